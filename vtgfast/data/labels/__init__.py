"""Queries, their labels and predictions, in every layout that is read."""

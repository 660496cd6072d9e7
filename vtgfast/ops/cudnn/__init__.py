"""Ops that run through cuDNN."""

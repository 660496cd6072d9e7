"""Searching feature stores."""

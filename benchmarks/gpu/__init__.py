"""Benchmarks and checks that need a GPU."""

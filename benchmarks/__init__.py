"""Benchmarks: `pytest benchmarks` on the CPU, and `benchmarks.gpu` on a GPU."""

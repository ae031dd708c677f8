"""Benchmarks, run from a clone with `python -m benchmarks.NAME`."""

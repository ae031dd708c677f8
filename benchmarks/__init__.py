"""Contains the benchmarks. Run one from a clone of the repository, with `python -m benchmarks.NAME`."""

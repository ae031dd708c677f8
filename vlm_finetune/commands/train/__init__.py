"""Implements the `train` command. Start reading at `run.py`, which takes one run from its settings to its result."""

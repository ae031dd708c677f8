"""Implements the `check` command and the plan of `train`.

Both describe the data and the run without loading any weights.
"""

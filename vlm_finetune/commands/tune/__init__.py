"""Implements the `tune` command. Start reading at `search.py`, which runs the trials and leaves the best run."""

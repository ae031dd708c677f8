"""Turns rows into tokens and a loss mask. Start with `encoder.py`."""

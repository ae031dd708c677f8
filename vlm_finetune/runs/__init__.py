"""The run folder, written and opened."""

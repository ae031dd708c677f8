"""The prefix tree, and attention over it."""

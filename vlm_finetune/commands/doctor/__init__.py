"""Implements the `doctor` command, which finds out what a run would get on this machine by trying it."""

"""Implements the `compare` command, which scores several runs on the same rows."""

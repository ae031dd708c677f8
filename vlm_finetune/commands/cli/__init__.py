"""Implements the command line, which turns flags into calls of the other commands.

Nothing here imports torch until a command runs, so that `--help` and errors in flags appear at once.
"""

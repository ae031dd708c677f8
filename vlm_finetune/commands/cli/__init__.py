"""Flags to recipe to command. Nothing here imports torch until a command runs."""

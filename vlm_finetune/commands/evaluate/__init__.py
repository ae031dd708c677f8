"""Implements the `evaluate` command, which compares a tuned model with its base model."""

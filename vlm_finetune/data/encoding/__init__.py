"""Rows to tokens and labels."""

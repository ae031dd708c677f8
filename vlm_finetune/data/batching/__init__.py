"""Rows to steps, ranks and forward passes."""

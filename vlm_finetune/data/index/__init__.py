"""Scans a dataset once, and stores its rows, token counts and images as an index in the cache."""

"""Provides helpers that every other package may use: errors, files, the cache and the terminal."""

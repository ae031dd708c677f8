"""Scores a model by what it generates."""

"""Scores answers against their references, and compares two models' scores. No model runs here.

Start with `score.py`, which validation, `evaluate`, `compare` and the built-in rewards all call.
"""

"""Implements the `predict` command and the `Predictor` class, which answer new questions with a saved run."""

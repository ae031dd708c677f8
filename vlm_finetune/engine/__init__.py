"""Runs the model. The stock pass and the fast path give the same log-probabilities and gradients.

Start with `network.py`. `fast_path.py` lists the optimizations, and `self_check.py` checks them on the user's model.
"""

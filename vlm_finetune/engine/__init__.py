"""Runs the model's forward pass and generation.

It does so either as transformers does (the "stock pass") or with our optimizations (the "fast path"). Both give the
same log-probabilities and gradients.

Start with `network.py`. `fast_path.py` lists the optimizations, and `self_check.py` checks them on the user's model.
"""

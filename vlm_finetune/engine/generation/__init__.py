"""Generates answers to prompts.

Start with `answerer.py`, which has the loop that the commands use. Below it, `generator.py` chooses between our own
decoder (`scheduler.py`) and transformers' `generate` (`stock.py`).
"""

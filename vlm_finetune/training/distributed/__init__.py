"""Shards the model and averages the gradients when training runs on several ranks."""

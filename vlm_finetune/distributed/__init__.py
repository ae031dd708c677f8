"""Ranks, shards and gradients."""

"""The start-up comparison of the fast path with the stock pass."""

"""The fast path: the stock loss and gradients, with nothing computed twice."""

"""One forward pass, stock or fast: the same log-probabilities and gradients, with nothing computed twice."""

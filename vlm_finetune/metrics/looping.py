"""Finds answers that repeat themselves."""

import numpy as np

LEAST_COPIES = 3
LEAST_CHARACTERS = 24


def loops(text: str) -> bool:
    """Whether some stretch of it is one piece, over and over. Spacing does not count."""
    characters = np.array(list(map(ord, " ".join(text.split()))))
    for period in range(1, len(characters) // LEAST_COPIES + 1 if len(characters) >= LEAST_CHARACTERS else 0):
        as_before = (characters[period:] == characters[:-period]).tobytes()
        if b"\1" * (max(LEAST_COPIES * period, LEAST_CHARACTERS) - period) in as_before:
            return True
    return False

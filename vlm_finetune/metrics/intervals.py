"""Computes confidence intervals with the bootstrap, which resamples groups of rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.sampler import random_state

RESAMPLES = 2000
MIN_GROUPS = 20
"""A score that rests on fewer independent groups of rows gets no interval, and so no verdict.

On fewer groups the percentile interval is far too narrow: two images that both turn right give "+100 to +100".
"""

Interval = tuple[float, float]


def resampled_weights(groups: Sequence[str]) -> Iterator[NDArray[np.float64]]:
    """Yield, for each bootstrap draw, how many times each row is drawn.

    `groups` has a key for each row. Rows with the same key are drawn together, because questions about one image tend
    to be right or wrong together. The draws are the same in every call, whatever the order of the rows.
    """
    keys, group_of_row = np.unique(np.array(groups), return_inverse=True)
    rng = random_state(0)
    for _ in range(RESAMPLES):
        times_drawn = np.bincount(rng.randint(len(keys), size=len(keys)), minlength=len(keys))
        yield times_drawn[group_of_row].astype(np.float64)


def percentile_interval(draws: NDArray[np.float64], group_count: int) -> Interval | None:
    """Return the 95% interval of a score's values in the draws, or None if it rests on too few groups.

    A draw that has no row to which the score applies has the value NaN, and is left out.
    """
    if group_count < MIN_GROUPS:
        return None
    low, high = np.nanpercentile(draws, [2.5, 97.5]).tolist()
    return low, high

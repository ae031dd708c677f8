"""How far a score could move on other images like these."""

from collections.abc import Hashable, Sequence

import numpy as np

from vlm_finetune.data.batching.sampling import random_state
from vlm_finetune.scores.tallies import Tally

RESAMPLES = 2000
Interval = tuple[float, float]


def intervals(tallies: Sequence[Tally], subjects: Sequence[Hashable]) -> list[Interval | None]:
    """The 95% percentile interval of each tally's ratio. Rows with one subject are drawn together.

    Questions about one image are right or wrong together, so drawing rows would give too narrow an interval.
    None where fewer than two subjects count towards the score.
    """
    numbers: dict[Hashable, int] = {}
    groups = [numbers.setdefault(subject, len(numbers)) for subject in subjects]
    count, chance = len(numbers), random_state(0)
    sums = np.zeros((count, 2 * len(tallies)))
    np.add.at(sums, groups, np.concatenate(tallies, axis=1))
    drawn = np.stack([np.bincount(chance.randint(count, size=count), minlength=count) @ sums for _ in range(RESAMPLES)])
    found: list[Interval | None] = []
    for column in range(0, sums.shape[1], 2):
        numerators, denominators = drawn[drawn[:, column + 1] > 0, column : column + 2].T
        low, high = np.percentile(numerators / denominators, [2.5, 97.5]).tolist()
        found.append((low, high) if np.count_nonzero(sums[:, column + 1]) > 1 else None)
    return found

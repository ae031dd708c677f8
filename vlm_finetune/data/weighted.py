"""The order of a mix whose datasets have weights."""

from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.index.row_index import NO_IMAGE, Numbers
from vlm_finetune.data.sampler import StepSampler, epoch_order, in_order_of

_SEED_STRIDE = 0x9E3779B1  # or datasets of one size would be shuffled alike


class WeightedSampler(StepSampler):
    """An epoch has as many rows as all datasets together, and takes a fixed number of them from each.

    A dataset is shuffled anew only once all its rows have been taken, whether that takes many epochs or part of one.
    """

    def __init__(self, sizes: list[int], weights: list[float], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._starts, self._quotas = np.cumsum([0, *sizes]).tolist(), quotas(weights, sum(sizes))
        # Whatever the first epoch, two shuffles' worth of rows hold a whole one.
        self.epochs_for_all = max(ceil(2 * size / quota) for size, quota in zip(sizes, self._quotas, strict=True))

    def shares(self, sizes: list[int]) -> NDArray[np.float64]:
        return np.array(self._quotas) / len(self.rows)

    def _shuffled(self, epoch: int, fitted_to: int | None) -> Numbers:
        """Each dataset's groups are spread evenly over the epoch, so that a few steps have its share too."""
        taken = [self._taken(dataset, epoch) for dataset in range(len(self._quotas))]
        times, sizes = [], []
        for rows in taken:
            firsts = _group_starts(self._images[rows], self._group_size)
            sizes.append(np.diff(firsts, append=len(rows)))
            times.append((firsts + sizes[-1] / 2) / len(rows))
        places = np.argsort(np.argsort(np.concatenate(times), kind="stable"))
        return np.concatenate(taken)[in_order_of(np.repeat(places, np.concatenate(sizes)), fitted_to)]

    def _taken(self, dataset: int, epoch: int) -> Numbers:
        start, quota = self._starts[dataset], self._quotas[dataset]
        images, seed = self._images[start : self._starts[dataset + 1]], (self._seed + dataset * _SEED_STRIDE) % 2**32
        first, skipped = divmod(epoch * quota, len(images))
        shuffles = range(first, first + ceil((skipped + quota) / len(images)))
        rows = np.concatenate([epoch_order(images, seed, number, self._group_size) for number in shuffles])
        return start + rows[skipped : skipped + quota]


def quotas(weights: list[float], total: int) -> list[int]:
    """Whole numbers, each at least 1, that add up to `total` and are as nearly in these proportions as can be."""
    relative = np.array(weights) / max(weights)
    exact = relative / relative.sum() * total
    counts = np.maximum(np.floor(exact), 1)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(np.where(counts > 1, counts - exact, -np.inf))] -= 1
    return list(map(int, counts))


def _group_starts(images: Numbers, group_size: int) -> Numbers:
    places = np.arange(len(images))
    is_new = (images != np.roll(images, 1)) | (images == NO_IMAGE)
    return np.flatnonzero((places - np.maximum.accumulate(places * is_new)) % group_size == 0)

"""Which rows each step takes. It depends on the dataset, the seed and the batch size, and on nothing else."""

from collections import deque
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.index.row_index import NO_IMAGE, Numbers

_LOOKAHEAD_GROUPS = 16


def random_state(*seeds: int) -> np.random.RandomState:
    # The legacy generator: NumPy promises that its stream never changes, and resumed runs rely on that.
    return np.random.RandomState([seed % 2**32 for seed in seeds])


def epoch_order(images: Numbers, seed: int, epoch: int, group_size: int, fitted_to: int | None = None) -> Numbers:
    """A shuffle of the rows in which those about one image are neighbours, up to `group_size` at a time.

    With `fitted_to`, groups move a little, so that steps of that many rows cut few of them in two.
    """
    rng, count = random_state(seed, epoch), len(images)
    subjects = np.where(images == NO_IMAGE, -1 - np.arange(count), images)
    by_subject = np.lexsort((rng.permutation(count), subjects))
    _, firsts, sizes = np.unique(subjects[by_subject], return_index=True, return_counts=True)
    starts_group = (np.arange(count) - np.repeat(firsts, sizes)) % group_size == 0
    groups = np.cumsum(starts_group) - 1
    places = rng.permutation(groups[-1] + 1)[groups]
    return by_subject[in_order_of(places, fitted_to)]


def in_order_of(places: Numbers, fitted_to: int | None) -> Numbers:
    """Sorts rows by the place of each one's group, from 0 up."""
    if fitted_to and places.max() + 1 < len(places):
        places = np.argsort(_fitted_order(np.bincount(places).tolist(), fitted_to))[places]
    return np.argsort(places, kind="stable")


def _fitted_order(sizes: list[int], batch_size: int) -> list[int]:
    """A step starts with the group that has waited longest, and ends with near ones that fill it, if any do."""
    waiting, order, rows = deque(range(len(sizes))), [], 0
    nearly_full = min(2 * max(sizes), batch_size - 1)
    while waiting:
        room, chosen = batch_size - rows % batch_size, []
        if room <= nearly_full:
            chosen = _exact_fit(list(islice(waiting, _LOOKAHEAD_GROUPS)), sizes, room)
        for group in chosen or [waiting[0]]:
            waiting.remove(group)
            order.append(group)
            rows += sizes[group]
    return order


def _exact_fit(groups: list[int], sizes: list[int], room: int) -> list[int]:
    """The earliest groups whose sizes add up to `room`, or none."""
    sums = [1]  # bit `n` of `sums[k]` is set if some of the last `k` groups add up to `n`
    for group in reversed(groups):
        sums.append(sums[-1] | sums[-1] << sizes[group])
    chosen = []
    for group, later in zip(groups, reversed(sums[:-1]), strict=True):
        if sizes[group] <= room and later >> (room - sizes[group]) & 1:
            chosen.append(group)
            room -= sizes[group]
    return chosen


class StepSampler:
    """Steps count from 0 and go on across epochs. An epoch's last step may be short."""

    epochs_for_all = 1
    """Any run of this many epochs takes every row."""

    def __init__(
        self, rows: Numbers, images: Numbers, seed: int, batch_size: int, group_size: int, fits_groups: bool = False
    ) -> None:
        self.rows, self.batch_size, self.fits_groups = rows, batch_size, fits_groups
        self._images, self._seed, self._group_size = images, seed, group_size
        self.steps_per_epoch = ceil(len(rows) / batch_size)
        self._latest: tuple[int, Numbers] | None = None

    def order(self, epoch: int) -> Numbers:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self.rows[self._shuffled(epoch, self.batch_size if self.fits_groups else None)]
        return self._latest[1]

    def _shuffled(self, epoch: int, fitted_to: int | None) -> Numbers:
        return epoch_order(self._images, self._seed, epoch, self._group_size, fitted_to)

    def rows_used(self, steps: int) -> Numbers:
        """Each row that the first steps take, at least once."""
        epochs, rest = divmod(min(steps, self.epochs_for_all * self.steps_per_epoch), self.steps_per_epoch)
        last = [self.order(epochs)[: rest * self.batch_size]] if rest else []
        return np.concatenate([*map(self.order, range(epochs)), *last])

    def shares(self, sizes: list[int]) -> NDArray[np.float64]:
        """Of an epoch, for datasets whose rows follow each other in `rows`."""
        return np.array(sizes) / len(self.rows)

    def rows_of(self, step: int) -> Numbers:
        epoch, within = divmod(step, self.steps_per_epoch)
        return self.order(epoch)[within * self.batch_size : (within + 1) * self.batch_size]

    def total_steps(self, max_steps: int | None, max_epochs: int | None) -> int:
        """The first limit wins. At least one must be given."""
        return min(filter(None, [max_steps, max_epochs and max_epochs * self.steps_per_epoch]))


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

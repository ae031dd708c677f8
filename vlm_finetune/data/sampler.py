"""Decides which rows each optimizer step takes. The order depends only on the data, the seed and the batch size."""

from collections import deque
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.index.row_index import NO_IMAGE, Numbers

_LOOKAHEAD_GROUPS = 16
_SEED_STRIDE = 0x9E3779B1  # Each dataset gets another seed. Otherwise datasets of one size would be shuffled alike.


def random_state(*seeds: int) -> np.random.RandomState:
    """Return NumPy's legacy generator for these seeds. Its stream never changes, and resumed runs rely on that."""
    return np.random.RandomState([seed % 2**32 for seed in seeds])


def epoch_order(images: Numbers, seed: int, epoch: int, group_size: int, fitted_to: int | None = None) -> Numbers:
    """Return the positions of the rows in shuffled order, with the rows about one image next to each other.

    `images` has each row's first image. At most `group_size` rows of an image form one group. If `fitted_to` is a batch
    size, groups are moved a little, so that few of them are cut in two by the end of a step.
    """
    rng, count = random_state(seed, epoch), len(images)
    # Each row without an image gets a key of its own, so it forms a group alone.
    image_keys = np.where(images == NO_IMAGE, -1 - np.arange(count), images)
    by_image = np.lexsort((rng.permutation(count), image_keys))
    _, firsts, sizes = np.unique(image_keys[by_image], return_index=True, return_counts=True)
    starts_group = (np.arange(count) - np.repeat(firsts, sizes)) % group_size == 0
    groups = np.cumsum(starts_group) - 1
    positions = rng.permutation(groups[-1] + 1)[groups]
    return by_image[in_order_of(positions, fitted_to)]


def in_order_of(positions: Numbers, fitted_to: int | None) -> Numbers:
    """Return the order that sorts rows by `positions`, which gives the position of each row's group, from 0 up.

    See `epoch_order` for `fitted_to`.
    """
    if fitted_to and positions.max() + 1 < len(positions):
        positions = np.argsort(_fitted_order(np.bincount(positions).tolist(), fitted_to))[positions]
    return np.argsort(positions, kind="stable")


def _fitted_order(sizes: list[int], batch_size: int) -> list[int]:
    """Reorder groups of these sizes so that steps end between two groups where possible, and return the order.

    A step starts with the group that has waited longest. It ends with nearby groups that fill it exactly, if there are
    any.
    """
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
    """Return the earliest groups of rows that have exactly `room` rows in all (a subset sum), or an empty list."""
    sums = [1]  # Bit `n` of `sums[k]` is set if some of the last `k` groups add up to `n`.
    for group in reversed(groups):
        sums.append(sums[-1] | sums[-1] << sizes[group])
    chosen = []
    for group, later in zip(groups, reversed(sums[:-1]), strict=True):
        if sizes[group] <= room and later >> (room - sizes[group]) & 1:
            chosen.append(group)
            room -= sizes[group]
    return chosen


class StepSampler:
    """Gives the rows of any optimizer step, so that all ranks agree on them and a run can resume at any step.

    Steps count from 0 and continue across epochs. An epoch's last step may be short. `images` has the first image of
    each of `rows`.
    """

    epochs_for_all = 1
    """Any stretch of this many epochs uses every row."""

    def __init__(
        self, rows: Numbers, images: Numbers, seed: int, batch_size: int, group_size: int, fits_groups: bool = False
    ) -> None:
        self.rows, self.batch_size, self.fits_groups = rows, batch_size, fits_groups
        self._images, self._seed, self._group_size = images, seed, group_size
        self.steps_per_epoch = ceil(len(rows) / batch_size)
        self._latest: tuple[int, Numbers] | None = None

    def order(self, epoch: int) -> Numbers:
        """Return the numbers of the rows in the order in which this epoch takes them."""
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self.rows[self._shuffled(epoch, self.batch_size if self.fits_groups else None)]
        return self._latest[1]

    def _shuffled(self, epoch: int, fitted_to: int | None) -> Numbers:
        """Return this epoch's order as positions in `rows`."""
        return epoch_order(self._images, self._seed, epoch, self._group_size, fitted_to)

    def rows_used(self, steps: int) -> Numbers:
        """Return the rows that the first `steps` steps take. A row may be listed more than once."""
        epochs, rest = divmod(min(steps, self.epochs_for_all * self.steps_per_epoch), self.steps_per_epoch)
        last = [self.order(epochs)[: rest * self.batch_size]] if rest else []
        return np.concatenate([*map(self.order, range(epochs)), *last])

    def shares(self, sizes: list[int]) -> NDArray[np.float64]:
        """Return each dataset's share of an epoch. The datasets have these sizes, and follow each other in `rows`."""
        return np.array(sizes) / len(self.rows)

    def rows_of(self, step: int) -> Numbers:
        """Return the numbers of the rows that this step takes, for all ranks together."""
        epoch, within = divmod(step, self.steps_per_epoch)
        return self.order(epoch)[within * self.batch_size : (within + 1) * self.batch_size]

    def total_steps(self, max_steps: int | None, max_epochs: int | None) -> int:
        """Return the number of steps until the run reaches either limit. At least one limit must be given."""
        return min(filter(None, [max_steps, max_epochs and max_epochs * self.steps_per_epoch]))


class WeightedSampler(StepSampler):
    """Chooses each step's rows from a mix whose datasets have weights.

    An epoch has as many rows as all datasets together, and takes a fixed number of them from each dataset. A dataset is
    shuffled again only when all its rows have been taken, whether that takes many epochs or a part of one.
    """

    def __init__(self, sizes: list[int], weights: list[float], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._starts, self._quotas = np.cumsum([0, *sizes]).tolist(), quotas(weights, sum(sizes))
        # Any 2 * size rows that are taken one after the other contain one whole shuffle of the dataset.
        self.epochs_for_all = max(ceil(2 * size / quota) for size, quota in zip(sizes, self._quotas, strict=True))

    def shares(self, sizes: list[int]) -> NDArray[np.float64]:
        return np.array(self._quotas) / len(self.rows)

    def _shuffled(self, epoch: int, fitted_to: int | None) -> Numbers:
        """Return this epoch's order, with each dataset spread evenly, so that any few steps have its share too."""
        taken = [self._taken(dataset, epoch) for dataset in range(len(self._quotas))]
        times, sizes = [], []
        for rows in taken:
            firsts = _group_starts(self._images[rows], self._group_size)
            sizes.append(np.diff(firsts, append=len(rows)))
            times.append((firsts + sizes[-1] / 2) / len(rows))
        positions = np.argsort(np.argsort(np.concatenate(times), kind="stable"))
        return np.concatenate(taken)[in_order_of(np.repeat(positions, np.concatenate(sizes)), fitted_to)]

    def _taken(self, dataset: int, epoch: int) -> Numbers:
        """Return the positions of the rows that this epoch takes from one dataset's endless series of shuffles."""
        start, quota = self._starts[dataset], self._quotas[dataset]
        images, seed = self._images[start : self._starts[dataset + 1]], (self._seed + dataset * _SEED_STRIDE) % 2**32
        first, skipped = divmod(epoch * quota, len(images))
        shuffles = range(first, first + ceil((skipped + quota) / len(images)))
        rows = np.concatenate([epoch_order(images, seed, number, self._group_size) for number in shuffles])
        return start + rows[skipped : skipped + quota]


def quotas(weights: list[float], total: int) -> list[int]:
    """Return integers that add up to `total` and are as near to these proportions as possible. Each is at least 1."""
    relative = np.array(weights) / max(weights)
    exact = relative / relative.sum() * total
    counts = np.maximum(np.floor(exact), 1)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(np.where(counts > 1, counts - exact, -np.inf))] -= 1
    return list(map(int, counts))


def _group_starts(images: Numbers, group_size: int) -> Numbers:
    """Return the positions at which a new group begins: at a new image, or after `group_size` rows of one image."""
    positions = np.arange(len(images))
    is_new = (images != np.roll(images, 1)) | (images == NO_IMAGE)
    return np.flatnonzero((positions - np.maximum.accumulate(np.where(is_new, positions, 0))) % group_size == 0)

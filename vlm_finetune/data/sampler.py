"""Which rows each step takes. It depends on the dataset, the seed and the batch size, and on nothing else."""

from collections import deque
from itertools import islice
from math import ceil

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

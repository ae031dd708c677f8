"""Which rows each step takes. It depends on the dataset, the seed and the batch size, and on nothing else."""

from math import ceil

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.index import NO_IMAGE

Numbers = NDArray[np.int64]


def random_state(*seeds: int) -> np.random.RandomState:
    # The legacy generator: NumPy promises that its stream never changes, and resumed runs rely on that.
    return np.random.RandomState(seeds)


def epoch_order(images: Numbers, seed: int, epoch: int, group_size: int) -> Numbers:
    """A shuffle of the rows in which those about one image are neighbours, up to `group_size` at a time."""
    chance, count = random_state(seed, epoch), len(images)
    subjects = np.where(images == NO_IMAGE, -1 - np.arange(count), images)
    by_subject = np.lexsort((chance.permutation(count), subjects))
    _, firsts, sizes = np.unique(subjects[by_subject], return_index=True, return_counts=True)
    starts_group = (np.arange(count) - np.repeat(firsts, sizes)) % group_size == 0
    groups = np.cumsum(starts_group) - 1
    return by_subject[np.argsort(chance.permutation(groups[-1] + 1)[groups], kind="stable")]


class StepSampler:
    """Steps count from 0 and go on across epochs. An epoch's last step may be short."""

    def __init__(self, rows: Numbers, images: Numbers, seed: int, batch_size: int, group_size: int) -> None:
        self.rows, self.batch_size = rows, batch_size
        self._images, self._seed, self._group_size = images, seed, group_size
        self.steps_per_epoch = ceil(len(rows) / batch_size)
        self._latest: tuple[int, Numbers] | None = None

    def order(self, epoch: int) -> Numbers:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self.rows[epoch_order(self._images, self._seed, epoch, self._group_size)]
        return self._latest[1]

    def rows_of(self, step: int) -> Numbers:
        epoch, within = divmod(step, self.steps_per_epoch)
        return self.order(epoch)[within * self.batch_size : (within + 1) * self.batch_size]

    def total_steps(self, max_steps: int | None, max_epochs: int | None) -> int:
        """The first limit wins. At least one must be given."""
        return min(filter(None, [max_steps, max_epochs and max_epochs * self.steps_per_epoch]))


def hold_out(row_count: int, images: Numbers, owners: Numbers, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Mark about `fraction` of the images' rows, so that no image is on both sides.

    Row `owners[i]` shows `images[i]`. Rows linked by any image, even through other rows, go together.
    """
    parent = list(range(row_count))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    first_owner: dict[int, int] = {}
    for image, owner in zip(images.tolist(), owners.tolist(), strict=True):
        parent[root(owner)] = root(first_owner.setdefault(image, owner))
    distinct, clusters = np.unique([root(row) for row in range(row_count)], return_inverse=True)
    held = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
    return random_state(seed).permutation(len(distinct))[clusters] < held

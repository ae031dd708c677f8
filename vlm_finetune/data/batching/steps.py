"""The dataset whose items are whole steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vlm_finetune.data.batching.batch import Collator, MicroBatch, StepBatch
from vlm_finetune.data.batching.partition import PassLimits, RowCost, partition
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.row_index import Numbers, RowIndex
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.errors import RunError, UserError

FILLER_ROW = Row("filler", (Turn.of("user", "a"), Turn.of("assistant", "a")))


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False
    """Weights are sharded, so all ranks must run equally many passes."""


@dataclass
class StepDataset(Dataset[StepBatch | UserError | RunError]):
    index: RowIndex
    rows_of: Callable[[int], Numbers]
    encoder: RowEncoder
    collator: Collator
    limits: PassLimits
    placement: Placement
    last_use: NDArray[np.int64] | None = None
    """For each image, the last step that needs it. None where all of them recur."""

    def __getitem__(self, step: int) -> StepBatch | UserError | RunError:
        try:
            return self._batch(step)
        except (UserError, RunError) as error:
            return error  # raised in a loader process, its message would become a traceback

    def _batch(self, step: int) -> StepBatch:
        numbers = self.rows_of(step)
        facts = self.index.facts[numbers]
        shares = share_out(self.index, numbers, self.placement.ranks, self.limits)
        passes = shares[self.placement.rank]
        micro_batches = [self.collate(members) for members in passes]
        if self.placement.in_lockstep:
            micro_batches += [self._filler() for _ in range(max(map(len, shares)) - len(passes))]
        totals = int(facts["labels"].sum()), int(facts["tokens"].sum())
        recurring = self._recurring(step, [cost.number for each in passes for cost in each])
        return StepBatch(micro_batches, *totals, numbers.tolist(), recurring)

    def collate(self, members: list[RowCost]) -> MicroBatch:
        return self.collator([self.index.encoded(cost.number, self.encoder) for cost in members])

    def _filler(self) -> MicroBatch:
        return replace(self.collator([self.encoder.encode(FILLER_ROW)]), is_filler=True)

    def _recurring(self, step: int, numbers: list[int]) -> set[str]:
        images, _ = self.index.images_of(np.array(numbers, dtype=np.int64))
        recurring = images if self.last_use is None else images[self.last_use[images] > step]
        return set(self.index.image_digests[recurring].astype(str).tolist())


def share_out(index: RowIndex, numbers: Numbers, ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """For each rank, its passes over a step's rows."""
    facts = index.facts[numbers]
    columns = (numbers, index.leading_images(numbers), facts["tokens"], facts["prefix_tokens"], facts["prefix"])
    costs = [RowCost(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]
    shares = partition(costs, ranks, limits)
    if limits.mixes_image_and_text_rows:
        return shares
    return [[alike for members in share for alike in _by_image_count(index, members)] for share in shares]


def _by_image_count(index: RowIndex, members: list[RowCost]) -> list[list[RowCost]]:
    """Under cross-attention, the text before a row's first image sees every image slot of its padded batch."""
    groups: dict[int, list[RowCost]] = {}
    for cost in members:
        groups.setdefault(int(index.facts["image_count"][cost.number]), []).append(cost)
    return list(groups.values())

"""The dataset whose items are whole steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vlm_finetune.data.batch import Collator, MicroBatch, StepBatch
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.groups import answer_passes, longest_answers
from vlm_finetune.data.index.row_index import Numbers, RowIndex
from vlm_finetune.data.partition import PassLimits, RowCost, partition
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.utils.errors import RunError, UserError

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
        own = [cost.number for each in passes for cost in each]
        totals = int(facts["labels"].sum()), int(facts["tokens"].sum() + facts["rejected_tokens"].sum())
        batch = StepBatch([], *totals, numbers.tolist(), self._recurring(step, own), limits=self.limits)
        if self.limits.group:
            dealt = [(cost.number, rank) for rank, share in enumerate(shares) for members in share for cost in members]
            places = zip(np.argsort(numbers, kind="stable").tolist(), sorted(dealt), strict=True)  # a row may recur
            batch.prompts = {place: self.index.row(n) for place, (n, rank) in places if rank == self.placement.rank}
            return batch
        batch.micro_batches = [self._collate([cost.number for cost in members]) for members in passes]
        if self.placement.in_lockstep:
            batch.micro_batches += fillers(self.collator, self.encoder, max(map(len, shares)) - len(passes))
        return batch

    def _collate(self, numbers: list[int]) -> MicroBatch:
        rows = [row for number in numbers for row in self.index.sequences(number, self.encoder)]
        return replace(self.collator(rows), row_numbers=numbers)

    def _recurring(self, step: int, numbers: list[int]) -> set[str]:
        images, _ = self.index.images_of(np.array(numbers, dtype=np.int64))
        recurring = images if self.last_use is None else images[self.last_use[images] > step]
        return set(self.index.image_digests[recurring].astype(str).tolist())


def fillers(collator: Collator, encoder: RowEncoder, count: int) -> list[MicroBatch]:
    return [replace(collator([encoder.encode(FILLER_ROW)]), is_filler=True) for _ in range(count)]


def foreseen_passes(
    index: RowIndex, members: list[RowCost], encoder: RowEncoder, limits: PassLimits
) -> list[tuple[list[EncodedRow], int]]:
    """The sequences of one of `share_out`'s passes, and their cost. Groups may need several, at their longest."""
    if not limits.group:
        return [([row for cost in members for row in index.sequences(cost.number, encoder)], limits.cost(members))]
    prompts = (encoder.encode_prompt(index.row(cost.number)) for cost in members)
    answers = [answer for prompt in prompts for answer in longest_answers(prompt, encoder, limits)]
    return [([answers[cost.number] for cost in each], limits.cost(each)) for each in answer_passes(answers, limits)]


def share_out(index: RowIndex, numbers: Numbers, ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """For each rank, its passes over a step's rows."""
    facts = index.facts[numbers]
    tokens, branches = np.maximum(facts["tokens"], facts["rejected_tokens"]), 1 + (facts["rejected_tokens"] > 0)
    if limits.group:
        tokens, branches = facts["shared"] + limits.group.answer_tokens, np.full(len(facts), limits.group.answers)
    images, counts = index.leading_images(numbers), facts["image_count"]
    columns = (numbers, images, tokens, facts["prefix_tokens"], facts["prefix"], branches, facts["shared"], counts)
    costs = [RowCost(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]
    return partition(costs, ranks, limits)

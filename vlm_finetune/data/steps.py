"""Defines `StepDataset`, the dataset whose items are whole optimizer steps."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vlm_finetune.data.augment import Augmentation
from vlm_finetune.data.batch import Collator, MicroBatch, StepBatch
from vlm_finetune.data.collate import row_errors
from vlm_finetune.data.custom_collate import CollateFnEncoder
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.index.row_index import Numbers, RowIndex
from vlm_finetune.data.partition import PassLimits, RowCost
from vlm_finetune.data.passes import share_out
from vlm_finetune.data.row import MediaFile, Row, Turn, map_leaves
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.files import seed_of

FILLER_ROW = Row("filler", (Turn.of("user", "a"), Turn.of("assistant", "a")))


@dataclass(frozen=True)
class Placement:
    """Says which rank a dataset serves, and how many ranks there are."""

    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False
    """True if the weights are sharded, so that all ranks must run the same number of passes."""


class Visit(NamedTuple):
    """Represents one use of a row in a step. A weighted mix can use a row several times in the same step."""

    step: int
    position: int
    """The row's position among the step's rows, which is the same for any number of ranks."""
    number: int
    """The row's number in the index."""


@dataclass
class StepDataset(Dataset[StepBatch | UserError | RunError]):
    """Returns this rank's share of a step as one item: read, augmented, encoded, and collated into micro-batches."""

    index: RowIndex
    rows_of: Callable[[int], Numbers]
    """Returns the numbers of a step's rows, for all ranks together."""
    encoder: RowEncoder
    collator: Collator
    dtype: torch.dtype
    limits: PassLimits
    placement: Placement
    seed: int
    augmentation: Augmentation | None = None
    last_use: NDArray[np.int64] | None = None
    """For each image, the last step that needs it. None means that all images are needed again."""

    def __getitem__(self, step: int) -> StepBatch | UserError | RunError:
        try:
            return self._step_batch(step)
        except (UserError, RunError) as error:
            return error  # The module raises it. Raised in a loader process, its message would become a traceback.

    def _step_batch(self, step: int) -> StepBatch:
        numbers = self.rows_of(step)
        shares = share_out(self.index, numbers, self.placement.ranks, self.limits)
        passes = _as_visits(shares, numbers, step)[self.placement.rank]
        visits = [visit for one_pass in passes for visit in one_pass]

        facts = self.index.facts[numbers]
        batch = StepBatch(
            micro_batches=[],
            supervised_tokens=int(facts["labels"].sum()),
            tokens=int(facts["tokens"].sum() + facts["rejected_tokens"].sum()),
            row_numbers=numbers.tolist(),
            recurring_images=self._recurring_images(step, visits),
            limits=self.limits,
        )
        if self.limits.group:  # the objective will generate answers, and collate them itself
            in_order = sorted(visits, key=lambda visit: (visit.number, visit.position))
            batch.prompts = {visit.position: self._row(visit) for visit in in_order}
            return batch

        batch.micro_batches = [self.micro_batch(one_pass) for one_pass in passes]
        if isinstance(self.encoder, CollateFnEncoder):
            batch.supervised_tokens = sum(sum(micro_batch.labels.sizes) for micro_batch in batch.micro_batches)
            batch.tokens = sum(len(row) for micro_batch in batch.micro_batches for row in micro_batch.rows)
            batch.has_local_counts = True
        if self.placement.in_lockstep:
            batch.micro_batches += fillers(self.collator, self.encoder, max(map(len, shares)) - len(passes))
        return batch

    def micro_batch(self, visits: list[Visit]) -> MicroBatch:
        """Return the batch for one forward pass, from the user's `collate_fn` or from our encoder and collator."""
        if isinstance(self.encoder, CollateFnEncoder):
            seed = seed_of(self.seed, "collate_fn", *visits[0])
            batch = self.encoder.collate([self._row(visit) for visit in visits], self.dtype, seed)
        else:
            batch = self.collator([sequence for visit in visits for sequence in self._sequences(visit)])
        return replace(batch, row_numbers=[visit.number for visit in visits])

    def _row(self, visit: Visit) -> Row:
        """Return a row that is not encoded yet, with its images augmented."""
        row = self.index.row(visit.number)
        if self.augmentation is None or self.encoder.image_tokens is None:
            return row
        at_model_size = row.with_images(self.encoder.image_tokens.at_budget)
        with row_errors(row.location):
            augmented = at_model_size.with_images(self._augmenter(visit))
        renamed = {old.digest: new.digest for old, new in zip(row.images, augmented.images, strict=True)}
        record = map_leaves(row.record, lambda value: renamed.get(value, value))  # it names its images by their digests
        return replace(augmented, record=record)

    def _sequences(self, visit: Visit) -> list[EncodedRow]:
        """Return a row's encoded sequence, or both of a preference pair, with the images augmented."""
        sequences = self.index.sequences(visit.number, self.encoder)
        if self.augmentation is None:
            return sequences
        augment = self._augmenter(visit)
        with row_errors(sequences[0].location):
            return [replace(sequence, images=tuple(map(augment, sequence.images))) for sequence in sequences]

    def _augmenter(self, visit: Visit) -> Callable[[MediaFile], MediaFile]:
        """Return the function that augments the images of one visit. Both sides of a pair get the same pixels."""
        augmentation, seed = self.augmentation, seed_of(self.seed, "augment", *visit)
        assert augmentation is not None
        return cache(lambda image: augmentation.apply(image, seed))

    def _recurring_images(self, step: int, visits: list[Visit]) -> set[str]:
        """Return the digests of these rows' images that a later step needs again."""
        images, _ = self.index.images_of(np.array([visit.number for visit in visits], dtype=np.int64))
        recurring = images if self.last_use is None else images[self.last_use[images] > step]
        return set(self.index.image_digests[recurring].astype(str).tolist())


def _as_visits(shares: list[list[list[RowCost]]], numbers: Numbers, step: int) -> list[list[list[Visit]]]:
    """Return each rank's passes with a `Visit` in place of each `RowCost`."""
    positions: dict[int, deque[int]] = defaultdict(deque)
    for position, number in enumerate(numbers.tolist()):
        positions[number].append(position)
    return [
        [[Visit(step, positions[cost.number].popleft(), cost.number) for cost in one_pass] for one_pass in passes]
        for passes in shares
    ]


def fillers(collator: Collator, encoder: RowEncoder, count: int) -> list[MicroBatch]:
    """Return `count` tiny passes without loss. With sharded weights, a rank with fewer passes than others runs them."""
    return [replace(collator([encoder.encode(FILLER_ROW)]), is_filler=True) for _ in range(count)]

"""Log-probabilities to a loss. A new objective is one file here."""

from typing import Protocol

from torch import Tensor

from vlm_finetune.data.batching.batch import MicroBatch, StepBatch


class Objective(Protocol):
    """A step's loss is the sum of `loss` over all passes of all ranks, divided by `denominator`.

    Sums, and never means, keep it the same however the rows are shared out.
    """

    def denominator(self, step: StepBatch) -> int: ...

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        """`log_probs` has a value for each label of each row, in order. `batch.labels.by_row` parts them."""

"""What the training loop asks of an objective, and what it offers one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.data.splits import Split
from vlm_finetune.engine.network import Network

Gather = Callable[[Any], list[Any]]
"""Every rank's value, on every rank."""


class Learner(Protocol):
    """The model in training, at the start of a step. Call its methods on every rank or on none."""

    network: Network
    step: int | None
    """From 1. None in validation."""

    @property
    def in_lockstep(self) -> bool: ...

    def gather(self, value: Any) -> list[Any]: ...

    def stop_if(self, problem: str | None) -> None:
        """Raises a `UserError` on all ranks, if any has one."""

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """The starting model's log-probabilities."""


class Objective:
    """A step's loss is the sum of `loss` over all passes of all ranks, divided by `denominator`.

    Sums, and never means, keep it the same however the rows are shared out.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def check(self, rows: Split) -> None:
        """Raises a `UserError` for what would fail in a step. No weights are loaded yet."""

    def prepare(self, step: StepBatch, learner: Learner) -> StepBatch:
        """What needs the model and no gradient, before a step's passes."""
        return step

    def denominator(self, step: StepBatch) -> int:
        raise NotImplementedError

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        """`log_probs` has a value for each label of each row, in order. `batch.labels.by_row` parts them."""
        raise NotImplementedError

    def metrics(self, gather: Gather) -> dict[str, float]:
        """Over all ranks, of the steps since the last call."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

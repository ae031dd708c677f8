"""What an objective can do with the model before a step's passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.engine.network import Network
from vlm_finetune.training.distributed.parallelism import Parallelism
from vlm_finetune.training.distributed.reference import StartingWeights
from vlm_finetune.utils.ranks import AgreedUserError, first_problem, gather


@dataclass
class StepLearner:
    network: Network
    parallelism: Parallelism
    starting_weights: StartingWeights | None
    step: int | None

    @property
    def in_lockstep(self) -> bool:
        return self.parallelism.in_lockstep

    def gather(self, value: Any) -> list[Any]:
        return gather(value)

    def stop_if(self, problem: str | None) -> None:
        if problem := first_problem(problem):
            raise AgreedUserError(problem)

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        assert self.starting_weights, "the settings say whether a reference is needed"
        with self.starting_weights.in_place(), self.network.evaluating(), self.network.passes():
            return [self.network(batch) for batch in batches]

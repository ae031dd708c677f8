"""Supervised training: the mean negative log-probability of a step's supervised tokens."""

from torch import Tensor

from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.training.objectives.base import Objective


class Supervised(Objective):
    def denominator(self, step: StepBatch) -> int:
        return step.supervised_tokens

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        return -log_probs.sum()

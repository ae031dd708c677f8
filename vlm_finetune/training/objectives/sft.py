"""Implements supervised fine-tuning (SFT), which teaches the model the answers in the data."""

from torch import Tensor

from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.training.objectives.base import Objective


class Supervised(Objective):
    """The loss is the usual cross-entropy of a language model, as a mean over all N labels of the step:

        loss = -1/N * sum over t of log p(y_t | x, y_<t)

    See Radford et al., 2018, "Improving Language Understanding by Generative Pre-Training".
    """

    def denominator(self, step: StepBatch) -> int:
        return step.supervised_tokens

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        return -log_probs.sum()

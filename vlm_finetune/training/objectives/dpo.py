"""Implements direct preference optimization (DPO), which makes chosen answers more likely than rejected ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vlm_finetune.config import Settings
from vlm_finetune.config.objective import BUILT_IN_NEEDS
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.models.precision import precision_name
from vlm_finetune.training.objectives.base import Gather, Objective, StepContext
from vlm_finetune.utils.ranks import to_device

_STATE_KEY = "reference_log_probs"
_TIE = 1e-3
"""Log-ratios that are closer than this count as equal. Otherwise rounding, and so the devices, would rank them."""

PairLogProbs = dict[int, list[float]]
"""The log-probabilities of the chosen and of the rejected answer, by the pair's number."""


class Dpo(Objective):
    """The loss compares the two answers' log-ratios against the reference model, as a mean over the step's pairs.

    With r(y) = log p(y | x) - log p_reference(y | x), and |y| the number of tokens in y, the loss of one pair is:

        sigmoid:  -log sigmoid(beta * (r(chosen) - r(rejected)))
        ipo:      (r(chosen) / |chosen| - r(rejected) / |rejected| - 1 / (2 * beta)) ** 2

    `objective.sft_weight` adds that multiple of the supervised loss on the chosen answers.

    See Rafailov et al., 2023, "Direct Preference Optimization" (arXiv:2305.18290), and for IPO, Azar et al., 2023,
    "A General Theoretical Paradigm to Understand Learning from Human Preferences" (arXiv:2310.12036).
    """

    needs = BUILT_IN_NEEDS["dpo"]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # The reference never changes, so each pair passes through it once. Every rank keeps all the results.
        self._training_reference: PairLogProbs = {}
        self._validation_reference: PairLogProbs = {}
        self._reference_precision: str | None = None
        self._supervised_weight = 0.0
        self._log_ratios: list[Tensor] = []

    def prepare(self, step: StepBatch, context: StepContext) -> StepBatch:
        """Give each micro-batch the reference's log-probabilities, as `extras["reference"]` of shape [pairs, 2]."""
        precision = precision_name(context.network.dtype)
        if precision != self._reference_precision:
            # After a resume in another precision, the difference between the two dtypes would enter the log-ratios.
            self._training_reference, self._validation_reference = {}, {}
            self._reference_precision = precision
        known = self._training_reference if context.step else self._validation_reference
        if not known.keys() >= set(step.row_numbers):
            _add_reference_log_probs(known, step, context)
        for batch in step.micro_batches:
            batch.extras["reference"] = torch.tensor([known[number] for number in batch.row_numbers])
        # The supervised loss is a mean over tokens, but the step's loss will be divided by the number of pairs.
        self._supervised_weight = self.settings.objective.sft_weight * len(step.row_numbers) / step.supervised_tokens
        return step

    def denominator(self, step: StepBatch) -> int:
        return len(step.row_numbers)

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        beta = self.settings.objective.effective_beta
        policy = _sums_by_pair(log_probs, batch)
        log_ratios = policy - to_device(batch.extras["reference"], policy.device)  # [pairs, 2]
        self._log_ratios.append(log_ratios.detach())
        if self.settings.objective.dpo_loss == "ipo":
            lengths = to_device(torch.tensor(batch.labels.sizes).view(-1, 2), policy.device)
            per_token = log_ratios / lengths
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)).square()
        else:
            losses = -logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1]))
        return losses.sum() - self._supervised_weight * policy[:, 0].sum()

    def metrics(self, gather: Gather) -> dict[str, float]:
        local_pairs = [pair for log_ratios in self._log_ratios for pair in log_ratios.tolist()]
        self._log_ratios = []
        chosen, rejected = torch.tensor([pair for pairs in gather(local_pairs) for pair in pairs]).T
        beta = self.settings.objective.effective_beta
        return {
            "reward_accuracy": (chosen - rejected > _TIE).double().mean().item(),
            "reward_margin": beta * (chosen - rejected).mean().item(),
            "reward_chosen": beta * chosen.mean().item(),
            "reward_rejected": beta * rejected.mean().item(),
        }

    def state_dict(self) -> dict[str, Any]:
        pairs = torch.tensor(list(self._training_reference), dtype=torch.int64)
        values = torch.tensor(list(self._training_reference.values()))
        return {_STATE_KEY: {"pairs": pairs, "values": values, "precision": self._reference_precision}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if saved := state.get(_STATE_KEY):
            self._training_reference = dict(zip(saved["pairs"].tolist(), saved["values"].tolist(), strict=True))
            self._reference_precision = saved.get("precision")


def _add_reference_log_probs(known: PairLogProbs, step: StepBatch, context: StepContext) -> None:
    """Run the reference model on the step's new pairs, and add the results of all ranks to `known`."""
    batches = [batch for batch in step.micro_batches if context.in_lockstep or set(batch.row_numbers) - known.keys()]
    computed: PairLogProbs = {}
    for batch, log_probs in zip(batches, context.reference(batches), strict=True):
        if not batch.is_filler:
            computed.update(zip(batch.row_numbers, _sums_by_pair(log_probs, batch).tolist(), strict=True))
    known |= {
        number: pair for pairs in context.gather(computed) for number, pair in pairs.items() if number not in known
    }


def _sums_by_pair(log_probs: Tensor, batch: MicroBatch) -> Tensor:
    """Sum the log-probabilities of each answer, from shape [labels] to [pairs, 2]. The chosen answer is first."""
    return torch.stack([row.sum() for row in batch.labels.by_row(log_probs)]).view(-1, 2)

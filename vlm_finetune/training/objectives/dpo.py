"""Direct preference optimization: raises a pair's chosen answer over its rejected one, against the starting model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.models.precision import precision_name
from vlm_finetune.training.objectives.base import Gather, Learner, Objective
from vlm_finetune.utils.ranks import to_device

_STATE = "reference_log_probs"
_TIE = 1e-3  # in log-probability. Below it, rounding would decide, and so the devices would


class Dpo(Objective):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._trained: dict[int, list[float]] = {}
        """The reference's log-probability of both answers, by the pair's number. Every rank has all that are known."""
        self._validated: dict[int, list[float]] = {}
        self._precision: str | None = None
        """The precision in which those were computed."""
        self._supervised_weight = 0.0
        self._gains: list[Tensor] = []

    def prepare(self, step: StepBatch, learner: Learner) -> StepBatch:
        precision = precision_name(learner.network.dtype)
        if precision != self._precision:  # after a resume, the difference between two dtypes would count as a gain
            self._trained, self._validated, self._precision = {}, {}, precision
        known = self._trained if learner.step else self._validated
        if not known.keys() >= set(step.row_numbers):
            new = [each for each in step.micro_batches if learner.in_lockstep or set(each.row_numbers) - known.keys()]
            found: dict[int, list[float]] = {}
            for batch, log_probs in zip(new, learner.reference(new), strict=True):
                if not batch.is_filler:
                    found.update(zip(batch.row_numbers, _by_pair(log_probs, batch).tolist(), strict=True))
            known |= {n: pair for each in learner.gather(found) for n, pair in each.items() if n not in known}
        for batch in step.micro_batches:
            batch.extras["reference"] = torch.tensor([known[number] for number in batch.row_numbers])
        # That term is a mean over tokens, and the step is divided by its pairs.
        self._supervised_weight = self.settings.objective.sft_weight * len(step.row_numbers) / step.supervised_tokens
        return step

    def denominator(self, step: StepBatch) -> int:
        return len(step.row_numbers)

    def loss(self, log_probs: Tensor, batch: MicroBatch) -> Tensor:
        own, policy = self.settings.objective, _by_pair(log_probs, batch)
        gains = policy - to_device(batch.extras["reference"], policy.device)
        self._gains.append(gains.detach())
        if own.dpo_loss == "ipo":
            a_token = gains / to_device(torch.tensor(batch.labels.sizes).view(-1, 2), gains.device)
            losses = (a_token[:, 0] - a_token[:, 1] - 1 / (2 * own.effective_beta)).square()
        else:
            losses = -logsigmoid(own.effective_beta * (gains[:, 0] - gains[:, 1]))
        return losses.sum() - self._supervised_weight * policy[:, 0].sum()

    def metrics(self, gather: Gather) -> dict[str, float]:
        own, self._gains = [pair for gains in self._gains for pair in gains.tolist()], []
        chosen, rejected = torch.tensor([pair for each in gather(own) for pair in each]).T
        beta = self.settings.objective.effective_beta
        return {
            "reward_accuracy": (chosen - rejected > _TIE).double().mean().item(),
            "reward_margin": beta * (chosen - rejected).mean().item(),
            "reward_chosen": beta * chosen.mean().item(),
            "reward_rejected": beta * rejected.mean().item(),
        }

    def state_dict(self) -> dict[str, Any]:
        numbers, values = list(self._trained), list(self._trained.values())
        pairs = torch.tensor(numbers, dtype=torch.int64)
        return {_STATE: {"pairs": pairs, "values": torch.tensor(values), "precision": self._precision}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if saved := state.get(_STATE):
            self._trained = dict(zip(saved["pairs"].tolist(), saved["values"].tolist(), strict=True))
            self._precision = saved.get("precision")


def _by_pair(log_probs: Tensor, batch: MicroBatch) -> Tensor:
    """The chosen and the rejected answer's sum, in a row for each pair."""
    return torch.stack([row.sum() for row in batch.labels.by_row(log_probs)]).view(-1, 2)

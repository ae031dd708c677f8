"""Log-probabilities to a loss. A new objective is one file here, and a line in this table."""

from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.training.objectives.base import Objective
from vlm_finetune.training.objectives.dpo import Dpo
from vlm_finetune.training.objectives.grpo import Grpo
from vlm_finetune.training.objectives.sft import Supervised

OBJECTIVES = {"sft": Supervised, "dpo": Dpo, "grpo": Grpo}


def objective_of(settings: Settings, own: Any = None) -> Objective:
    """A program's `own` needs no more than `denominator` and `loss`."""
    if own is None or isinstance(own, Objective):
        return own or OBJECTIVES[settings.objective.name](settings)
    vars(objective := Objective(settings)).update(denominator=own.denominator, loss=own.loss)
    return objective

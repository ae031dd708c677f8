"""Contains the objectives, which turn the model's log-probabilities into a loss. `base.py` says how to write one."""

from vlm_finetune.config import Settings
from vlm_finetune.training.objectives.base import Objective
from vlm_finetune.training.objectives.dpo import Dpo
from vlm_finetune.training.objectives.grpo import Grpo
from vlm_finetune.training.objectives.sft import Supervised
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.user_code import user_errors

OBJECTIVES = {"sft": Supervised, "dpo": Dpo, "grpo": Grpo}


def objective_of(settings: Settings, given: Objective | None = None) -> Objective:
    """Return the objective to train with: `given`, or else what `objective.factory` or `objective.name` selects.

    For a factory, this also fills in `objective.summary`, which the plan, the model card and later commands read.
    """
    chosen = settings.objective
    if given is not None:
        return _checked(given, settings)
    if chosen.factory is not None:
        with user_errors("objective.factory"):
            objective = _checked(chosen.factory(settings), settings)
            chosen.record_summary(objective.describe())
        return objective
    if chosen.summary is not None:
        raise UserError(
            f"These settings are from a run with its own objective ({chosen.summary.get('description')}), and do not "
            "have that code. Set objective.factory, or set objective.summary=none to train with --objective."
        )
    return OBJECTIVES[chosen.name](settings)


def _checked(objective: object, settings: Settings) -> Objective:
    """Return a user's objective, or raise a `UserError` if training could not give it what it needs."""
    name = type(objective).__name__
    if not isinstance(objective, Objective):
        raise UserError(
            f"The objective must be an instance of a subclass of vlm_finetune.Objective, and {name} is not."
        )
    if type(objective).loss is Objective.loss:
        raise UserError(f"The objective {name} has no loss. Give it a method loss(self, log_probs, batch).")
    if objective.needs not in (None, settings.objective.needs):
        raise UserError(
            f"The needs of the objective {name} must be known before it is built. Set objective.factory to its class, "
            "and give that class the attribute needs = ObjectiveNeeds(...)."
        )
    return objective

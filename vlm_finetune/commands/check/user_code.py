"""Tries the user's own code on the run's first step, so that `check` finds its errors without loading weights.

Other pieces need no trial here. The scan calls `data.transform`, the model's outline is built with `model.family`, and
the plan calls `optimizer.factory` and `schedule.factory`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import MicroBatch, StepBatch
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.training.objectives.base import Objective, StepContext
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.user_code import user_errors


def try_user_code(data: FinetuneDataModule, objective: Objective, device: str) -> None:
    """Raise a `UserError` if the user's augmentation, collate_fn or objective fails on the first step's rows."""
    settings, train = data.settings, data.splits[0]
    if train.damaged:
        return  # The step may not be readable. `check` lists the damaged rows, and fails because of them.
    data.check_augment()
    if settings.data.collate_fn is None and settings.objective.factory is None:
        return
    step = _first_step(data)
    if settings.objective.factory is not None:
        on_gpu = device == "cuda" and torch.cuda.is_available()
        with suppress(_NeedsWeightsError), user_errors("objective.factory"):
            _try_objective(objective, step, _ContextWithoutModel(settings, torch.device("cuda" if on_gpu else "cpu")))


def _first_step(data: FinetuneDataModule) -> StepBatch:
    """Return the first step as stock padded batches. They are made for a CPU, since this machine may have no GPU."""
    on_cpu = FinetuneDataModule(replace(data.settings, trainer=replace(data.settings.trainer, accelerator="cpu")))
    on_cpu.encoder, on_cpu.splits = data.encoder, data.splits
    step: StepBatch | Exception = on_cpu.train_dataloader().dataset[0]
    if isinstance(step, Exception):
        raise step
    return step


class _NeedsWeightsError(RunError):
    """Raised when the objective has asked for something that only the real model can give, so the trial ends there."""


@dataclass
class _ContextWithoutModel:
    """Stands in for a `StepContext` on a single rank. Its reference model returns made-up log-probabilities."""

    settings: Settings
    device: torch.device
    step: int = 1
    in_lockstep: bool = False

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def stop_if(self, problem: str | None) -> None:
        if problem:
            raise UserError(problem)

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        return [self.log_probs(batch) for batch in batches]

    def log_probs(self, batch: MicroBatch) -> Tensor:
        """Return made-up log-probabilities of shape [labels]."""
        return torch.linspace(-2.0, -1.0, sum(batch.labels.sizes), device=self.device)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsWeightsError(name)


def _try_objective(objective: Objective, step: StepBatch, context: _ContextWithoutModel) -> None:
    """Call the objective's methods in the order of a training step."""
    if objective.callbacks():
        return  # Its methods may rely on what those callbacks set up in a real run.
    with torch.no_grad():
        step = objective.prepare(step, cast(StepContext, context))
    objective.denominator(step)
    for batch in step.micro_batches:
        loss = objective.loss(context.log_probs(batch).requires_grad_(), batch.to(context.device))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise UserError(
                f"{type(objective).__name__}.loss must return a scalar tensor that has a gradient. "
                "Compute it from log_probs with torch, and end with .sum()."
            )
        loss.backward()
    objective.metrics(context.gather)

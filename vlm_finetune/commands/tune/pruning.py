"""Stops a trial early, if it lags behind the finished trials or cannot end in time.

Trials differ in their length, and their learning rate decays over that length. So they are compared after the same
share of their own schedules, and never after the same number of steps.
"""

import math
import time
from collections.abc import Iterable, Mapping
from statistics import median
from typing import TYPE_CHECKING, Any

from lightning import Callback, Trainer
from optuna.pruners import MedianPruner
from optuna.trial import create_trial

from vlm_finetune.commands.tune.record import Check, Record, State
from vlm_finetune.commands.tune.studies import study_of
from vlm_finetune.utils.ranks import AgreedFailure, sum_over_ranks

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule

PARTS = 3
"""A trial is validated after each of this many equal parts of its steps."""
TRIALS_BEFORE_PRUNING = 2
_STEPS_TO_MEASURE = 8


class StoppedEarly(AgreedFailure):
    """Raised on every rank to end a trial that is not worth finishing. Its argument is the trial's new state."""

    exit_status = 0  # W&B shows the run as finished, and not as failed

    @property
    def state(self) -> State:
        return self.args[0]


def checks_in(metrics: Iterable[Mapping[str, Any]], score: str, total_steps: int) -> list[Check]:
    """Return the first validation after each part of a trial but the last, from lines of `metrics.jsonl`."""
    checks: dict[int, Check] = {}
    for line in metrics:
        part = PARTS * line["step"] // total_steps
        values: list[Any] = [line.get(f"val_{score}"), line.get("val_loss")]
        if 0 < part < PARTS and all(value is not None and math.isfinite(value) for value in values):
            checks.setdefault(part, Check(part, *values))
    return list(checks.values())


def lags_behind(check: Check, record: Record) -> bool:
    """Return whether both the score and the loss are worse than the median of the finished trials at that part.

    Neither is enough alone. The score of a few rows is noisy, and the loss often rises while the answers improve.
    """

    def is_worse(measure: str, direction: str) -> bool:
        curves = ({past.part: getattr(past, measure) for past in trial.checks} for trial in record.ranking)
        finished = (create_trial(value=0.0, intermediate_values=curve) for curve in curves)  # only the curves count
        pruner = MedianPruner(TRIALS_BEFORE_PRUNING, n_min_trials=TRIALS_BEFORE_PRUNING)
        trial = study_of(finished, direction=direction, pruner=pruner).ask()
        trial.report(getattr(check, measure), check.part)
        return trial.should_prune()

    return is_worse("score", "minimize" if record.mode == "min" else "maximize") and is_worse("loss", "minimize")


class Pruning(Callback):
    """Raises `StoppedEarly` before a step, when the step before it has been recorded.

    Args:
        record: The search so far.
        deadline: The `time.time()` by which the trial must end.
    """

    def __init__(self, record: Record, deadline: float) -> None:
        self._record, self._deadline = record, deadline
        self._checked_parts: set[int] = set()
        self._step_seconds: list[float] = []
        self._encoding_seconds = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        # The vision tower's time is left out, because it ends when all features are stored.
        before, self._encoding_seconds = self._encoding_seconds, module.network.images.encoding_seconds
        self._step_seconds.append(module.latest_metrics["step_seconds"] - (self._encoding_seconds - before))

    def on_train_batch_start(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        if not self._step_seconds:
            return
        total_steps = module.data.total_steps
        for check in checks_in([module.latest_metrics], self._record.ranked_by, total_steps):
            if check.part not in self._checked_parts and lags_behind(check, self._record):
                _stop(trainer, module, "pruned")
            self._checked_parts.add(check.part)
        if len(self._step_seconds) % _STEPS_TO_MEASURE == 0:
            end = time.time() + median(self._step_seconds) * (total_steps - trainer.global_step)
            if trainer.strategy.broadcast(end > self._deadline):
                _stop(trainer, module, "out of time")


def _stop(trainer: Trainer, module: "FinetuneModule", state: State) -> None:
    """End the trial, unless a signal has just come. That stops the whole search after the next step."""
    if not sum_over_ranks(trainer.strategy.root_device, signals=bool(module.stop_signal))["signals"]:
        raise StoppedEarly(state)

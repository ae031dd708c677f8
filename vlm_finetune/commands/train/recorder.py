"""Defines the callback that writes a run's metrics and checkpoints, and stops it on a signal."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from lightning import Callback, LightningModule, Trainer

from vlm_finetune.commands.train.resume import IDENTITY_KEY
from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.config.migrations import SCORES_VERSION, upgrade_best_score
from vlm_finetune.config.training import CheckpointSettings
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.training.distributed.reference import StartingWeights
from vlm_finetune.utils.errors import Halted
from vlm_finetune.utils.files import write_json
from vlm_finetune.utils.kept_rows import keep_rows
from vlm_finetune.utils.ranks import AgreedFailure, sum_over_ranks

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule

MOST_SAVING_SHARE = 0.1
"""The largest share of a run's time that goes to checkpoints which are saved by the clock."""


def on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    """Install `handler` for SIGINT and SIGTERM."""
    if threading.current_thread() is threading.main_thread():  # no other thread gets signals
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)


class Stopped(AgreedFailure, Halted):
    """Raised to end a run after a signal. Every rank raises it, after the same step."""

    def __init__(self, number: int, step: int, run: RunFolder) -> None:
        super().__init__(number, step, run)
        self.exit_status, self.by_ctrl_c, self.run = 128 + number, number == signal.SIGINT, run

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.args[0]).name} after step {self.args[1]}."


class RunRecorder(Callback):
    """Writes the run's recipe, metrics and checkpoints, tracks the best validation, and stops the run on a signal.

    A step is recorded when the next one starts, or when training ends. By then its validation, if any, is over.
    """

    def __init__(
        self, run: RunFolder, settings: CheckpointSettings, identity: dict[str, Any], recipe: dict[str, Any]
    ) -> None:
        self.run, self._settings, self._identity, self._recipe = run, settings, identity, recipe
        self.train_seconds = 0.0
        self.best: dict[str, float] = {}
        """The `step` and the monitored score of the best validation so far. Empty without one."""
        self.best_weights: StartingWeights | None = None
        """A copy of that step's weights in host memory, where they are wanted and checkpoints are disabled."""
        self._loss_at_best, self._best_is_outdated = math.inf, False
        self._recorded_step = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "loss_at_best": self._loss_at_best,
            "best_is_outdated": self._best_is_outdated,
            "scores_version": SCORES_VERSION,
            "train_seconds": self.train_seconds,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.train_seconds = state_dict["best"], state_dict["train_seconds"]
        self._loss_at_best = state_dict["loss_at_best"]
        self._best_is_outdated = state_dict.get("best_is_outdated", False)

    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        upgrade_best_score(states[self.state_key], [states[key] for key in states if key.startswith("Patience")])

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[IDENTITY_KEY] = self._identity

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.run = trainer.strategy.broadcast(self.run)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._clock = time.monotonic()
        self._saved_at = self._save_seconds = 0.0  # when the latest save ended, and how long it took

    def on_train_start(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        self._recorded_step = trainer.global_step
        if trainer.is_global_zero:  # only now, so that a run that is refused leaves the folder as it was
            write_json(self.run.recipe, keep_rows(self._recipe, self.run.path))
            self.run.rewind(trainer.global_step)

        def ask_to_stop(number: int, _: FrameType | None) -> None:
            if module.stop_signal and number == signal.SIGINT:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
            module.stop_signal = number
            if trainer.is_global_zero:
                os.write(2, b"\nStopping after this step.\n")

        # This replaces Lightning's handler, which would run a collective from inside the signal handler.
        # Lightning restores the original handlers after `fit`.
        on_stop_signals(ask_to_stop)

    def on_train_batch_start(self, trainer: Trainer, module: "FinetuneModule", batch: Any, *_: Any) -> None:  # type: ignore[override]
        # A batch that could not be loaded ends the run in `training_step`, so the steps so far are saved first.
        will_fail = isinstance(batch, Exception)
        if trainer.world_size > 1:
            will_fail = bool(sum_over_ranks(trainer.strategy.root_device, failed=will_fail)["failed"])
        self._record(trainer, module, force_save=will_fail or bool(module.agreed_stop_signal))
        if module.agreed_stop_signal:
            raise Stopped(module.agreed_stop_signal, trainer.global_step, self.run)

    def on_train_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        self._record(trainer, module, force_save=True)

    def _record(self, trainer: Trainer, module: "FinetuneModule", force_save: bool = False) -> None:
        """Write the latest step's metrics, and save a checkpoint if one is due. Each step is recorded only once."""
        step, metrics, now = trainer.global_step, module.latest_metrics, time.monotonic()
        if step == self._recorded_step:
            return
        self._recorded_step = step
        self.train_seconds, self._clock = self.train_seconds + now - self._clock, now
        if trainer.is_global_zero:
            self.run.append_metrics(metrics)
        is_best = self._is_best(metrics, module.settings.evaluation)
        if is_best:
            key = module.settings.evaluation.monitored
            self.best, self._loss_at_best = {"step": step, key: metrics[key]}, metrics["val_loss"]
            self._best_is_outdated = False
            if self._settings.disabled and module.settings.wants_best_weights:
                self.best_weights = None  # frees the earlier copy first
                self.best_weights = StartingWeights(module.trainable, module.parallelism.release)
        if not self._settings.disabled and (force_save or is_best or self._is_due(step, module.agreed_seconds)):
            started = time.monotonic()
            self._save(trainer)
            self._save_seconds = trainer.strategy.broadcast(time.monotonic() - started)  # all ranks use one clock
            self._saved_at = module.agreed_seconds + self._save_seconds

    def _is_best(self, metrics: dict[str, float], evaluation: EvaluationSettings) -> bool:
        """Return whether this step has the best validation score so far. Of two equal scores, the lower loss wins."""
        key = evaluation.monitored
        if not math.isfinite(metrics.get(key, math.nan)):
            return False
        if key not in self.best or self._best_is_outdated:
            return True
        sign = 1 if evaluation.mode == "min" else -1
        return (sign * metrics[key], metrics["val_loss"]) < (sign * self.best[key], self._loss_at_best)

    def _is_due(self, step: int, seconds: float) -> bool:
        """Return whether enough steps or enough time have passed for another checkpoint."""
        steps, minutes = self._settings.every_steps, self._settings.every_minutes
        if steps and step % steps == 0:
            return True
        least_pause = self._save_seconds * (1 / MOST_SAVING_SHARE - 1)
        return minutes is not None and seconds - self._saved_at >= max(60 * minutes, least_pause)

    def _save(self, trainer: Trainer) -> None:
        """Save a checkpoint, and delete the old ones beyond `checkpoint.keep`, except the best."""
        trainer.save_checkpoint(self.run.checkpoint(trainer.global_step), weights_only=False)
        if trainer.is_global_zero:
            for step in self.run.checkpoint_steps()[: -self._settings.keep]:
                if step != self.best.get("step"):
                    trainer.strategy.checkpoint_io.remove_checkpoint(self.run.checkpoint(step))

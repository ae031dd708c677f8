"""Connects a run to NeMo's experiment manager and learning-rate schedules. No other file imports NeMo."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from vlm_finetune.config import Settings
from vlm_finetune.config.integrations import NemoSettings
from vlm_finetune.utils.errors import UserError, first_line, suggestion
from vlm_finetune.utils.isolation import environment_variable
from vlm_finetune.utils.terminal import say

# NeMo's checkpoints would be a second format, and its epoch loop would not know the step that a run resumes at.
_FIXED_OPTIONS = {"create_checkpoint_callback": False, "disable_validation_on_resume": False}
# Its timers and its wait for rank 0 serve only those checkpoints and logs.
_DEFAULT_OPTIONS = {"log_step_timing": False, "log_tflops_per_sec_per_gpu": False, "seconds_to_sleep": 0}


def nemo_problems(settings: Settings) -> Iterator[str]:
    """Yield an error message if NeMo is needed and not installed, or if it refuses the schedule's settings."""
    if not (settings.nemo.exp_manager or settings.nemo.schedule):
        return
    if find_spec("nemo") is None:
        yield "The nemo settings need an extra. In an environment of its own, run: pip install '.[nemo]'"
        return
    _switch_telemetry_off()
    from nemo.utils import logging as nemo_logging

    nemo_logging.set_verbosity(max(logging.getLogger("lightning").level, logging.INFO))
    if settings.nemo.schedule:
        trial = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=settings.learning_rate)
        try:
            nemo_schedule(trial, settings.nemo, total_steps=10**6)
        except UserError as error:
            yield str(error)


def _switch_telemetry_off() -> None:
    """Turn off NeMo's telemetry, OneLogger.

    Importing NeMo would start it, with any exporter that is configured on the machine.
    """
    if "nemo" not in sys.modules:
        from nv_one_logger.training_telemetry.api.training_telemetry_provider import TrainingTelemetryProvider

        TrainingTelemetryProvider.instance().with_config_override({"enable_for_current_rank": False})


def hand_to_exp_manager(trainer: Trainer, nemo: NemoSettings, run: Path | None) -> Path:
    """Let NeMo's `exp_manager` set up the Trainer, and return the run folder.

    NeMo's own files go into a separate folder, because it moves them aside at each start.
    """
    from nemo.utils.exceptions import NeMoBaseException
    from nemo.utils.exp_manager import exp_manager
    from omegaconf.errors import OmegaConfBaseException

    if fixed := sorted(nemo.options.keys() & _FIXED_OPTIONS):
        raise UserError(f"nemo.options cannot set {', '.join(fixed)}: the checkpoint settings take their place.")
    config = {
        **({"explicit_log_dir": str(run / "nemo")} if run else {"exp_dir": nemo.exp_dir, "name": nemo.name}),
        "resume_if_exists": nemo.resume_if_exists,
        "resume_ignore_no_checkpoint": True,
        "max_time_per_run": nemo.max_time_per_run,
        "create_tensorboard_logger": not trainer.loggers,
    }
    try:
        # NeMo has no option against saving the `git diff` of the working directory, so git must find no repository.
        with environment_variable("GIT_DIR", os.devnull):
            log_dir = exp_manager(trainer, _DEFAULT_OPTIONS | config | nemo.options | _FIXED_OPTIONS)
    except (NeMoBaseException, OmegaConfBaseException, ValueError) as error:
        raise UserError(f"NeMo's exp_manager refuses its settings: {first_line(error)}") from error
    if nemo.max_time_per_run:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [_WallTime(callback) if isinstance(callback, Timer) else callback for callback in callbacks]
    return run or Path(log_dir) / "run"


class _WallTime(Callback):
    """Stops the run with a checkpoint when NeMo's time limit is reached. NeMo's timer would stop it without one."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._timer.on_train_start(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.is_global_zero and not module.stop_signal and (self._timer.time_remaining() or 0) <= 0:
            say("The time in nemo.max_time_per_run is up: stopping after this step, as on SIGTERM.")
            module.stop_signal = signal.SIGTERM


def nemo_schedule(optimizer: Optimizer, settings: NemoSettings, total_steps: int) -> LRScheduler:
    """Return the NeMo scheduler that `nemo.schedule` names."""
    _switch_telemetry_off()
    from nemo.core.optim.lr_scheduler import AVAILABLE_SCHEDULERS, get_scheduler

    by_step = AVAILABLE_SCHEDULERS.keys() - {"ReduceLROnPlateau"}  # that one depends on a metric, not on the step
    if settings.schedule not in by_step:
        raise UserError(f"nemo.schedule cannot be {settings.schedule}. {suggestion(str(settings.schedule), by_step)}")
    options = {"max_steps": total_steps, **settings.schedule_options}
    try:
        return get_scheduler(settings.schedule, **options)(optimizer)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{settings.schedule} refuses nemo.schedule_options: {first_line(error)}") from error

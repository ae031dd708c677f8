"""Explains the failures that a user can fix: a machine that lacks something, too little memory, or an error in code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from vlm_finetune.commands.check.remedies import memory_remedies
from vlm_finetune.commands.train.lost_ranks import is_lost_peer
from vlm_finetune.config import Settings
from vlm_finetune.models.devices import device_problems, device_type
from vlm_finetune.models.precision import bf16_is_fast, compute_dtype
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import (
    Halted,
    RunError,
    UserError,
    full_disk_explained,
    is_out_of_memory,
    out_of_memory_explained,
)
from vlm_finetune.utils.user_code import last_user_line, user_error


@contextmanager
def explained_failures(settings: Settings) -> Iterator[None]:
    """Turn the failures of a run that the user can fix into a `RunError` or a `UserError` with advice."""
    try:
        with (
            out_of_memory_explained(partial(memory_advice, settings)),
            explained_code_errors(settings),
            full_disk_explained("continue with --resume"),
        ):
            yield
    except SystemExit as ending:  # how Lightning answers a signal that comes before the first step, or a second Ctrl-C
        if isinstance(ending.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        if isinstance(ending, SIGTERMException):
            raise Halted("Stopped by SIGTERM before the first step.") from None
        raise


@contextmanager
def explained_code_errors(settings: Settings) -> Iterator[None]:
    """If the settings have code of the user's, turn an exception that passed through such code into a `UserError`.

    This covers the calls that Lightning and transformers make, such as the `step` of a user's optimizer.
    """
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        has_other_cause = is_out_of_memory(error) or is_lost_peer(error)
        if has_other_cause or not (settings.has_user_code and last_user_line(error)):
            raise
        raise user_error(error, "Your code") from error


def memory_advice(settings: Settings) -> str:
    """Return the lines that list the flags which would make this run need less memory."""
    model, trainer, half = settings.model, settings.trainer, None
    device = device_type(trainer.accelerator)
    on_gpu, spec = device == "cuda", load_spec(model)
    if on_gpu and compute_dtype(model.precision, "cuda", spec.config) == torch.float32:
        half = "bf16" if bf16_is_fast("cuda") else "fp16"
    lines = [f"  {mildest}" for mildest, *_ in memory_remedies(settings, half, device, spec.image_budget)]
    if not model.device_map and trainer.strategy == "auto" and trainer.world_size == 1:
        lines.append("  --set model.device_map=auto, with several GPUs (the loss stays the same)")
    if on_gpu:
        lines.append("`check --gpu-memory GB`, with this run's flags, estimates which are enough.")
    return "\n".join(["These would help:", *lines])


def machine_problems(settings: Settings) -> Iterator[str]:
    """Yield a message for each thing that the settings need and this machine lacks.

    These checks are apart from the settings' own, so that a recipe can be validated and printed on any machine.
    """
    model, optimizer, device = settings.model, settings.optimizer, device_type(settings.trainer.accelerator)
    yield from device_problems(settings.trainer)
    if not find_spec("bitsandbytes"):
        if model.quantisation_flag:
            yield f"{model.quantisation_flag} needs bitsandbytes: pip install bitsandbytes"
        if optimizer.kind.needs_bitsandbytes:
            yield f"The optimizer {optimizer.name} needs bitsandbytes: pip install bitsandbytes"
    if device == "mps" and optimizer.kind.needs_bitsandbytes:
        yield f"The optimizer {optimizer.name} does not run on an Apple GPU. Use --set optimizer.name=adamw."
    if settings.trainer.strategy == "deepspeed" and not find_spec("deepspeed"):
        yield "--strategy deepspeed needs the deepspeed extra: pip install deepspeed"
    if model.use_liger and not find_spec("liger_kernel"):
        yield "--use-liger needs the liger extra: pip install liger-kernel"
    if model.use_liger and device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        yield f"--use-liger needs an NVIDIA or AMD GPU, and this run is on the {device}. Drop the flag."

"""Turns the failures that users can mend into messages."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from vlm_finetune.commands.check.remedies import memory_remedies
from vlm_finetune.config import Settings
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.precision import bf16_is_fast, compute_dtype
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import RunError, first_line, full_disk_explained


@contextmanager
def explained_failures(settings: Settings) -> Iterator[None]:
    try:
        with full_disk_explained("continue with --resume"):
            yield
    except SystemExit as ending:  # how Lightning answers a signal that comes before the first step, or a second Ctrl-C
        if isinstance(ending.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        if isinstance(ending, SIGTERMException):
            raise RunError("Stopped by SIGTERM before the first step.") from None
        raise
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory: {first_line(error)}\n{_memory_advice(settings)}") from error


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    named = any(phrase in str(error) for phrase in ("can't allocate memory", "out of memory"))
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _memory_advice(settings: Settings) -> str:
    model, trainer, half = settings.model, settings.trainer, None
    on_gpu = device_type(trainer.accelerator) == "cuda"
    if on_gpu and compute_dtype(model.precision, "cuda", load_spec(model).config) == torch.float32:
        half = "bf16" if bf16_is_fast("cuda") else "fp16"
    lines = [f"  {mildest}" for mildest, *_ in memory_remedies(settings, half)]
    if not model.device_map and trainer.strategy == "auto" and trainer.world_size == 1:
        lines.append("  --set model.device_map=auto, with several GPUs (the loss stays the same)")
    if on_gpu:
        lines.append("`check --gpu-memory GB`, with this run's flags, estimates which are enough.")
    return "\n".join(["These would help:", *lines])

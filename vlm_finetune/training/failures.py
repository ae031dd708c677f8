"""Turns the failures that users can mend into messages."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vlm_finetune.config import Settings
from vlm_finetune.errors import RunError, first_line


@contextmanager
def explained_failures(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        remedies = "".join(f"\n  {remedy}" for remedy in _memory_remedies(settings))
        raise RunError(f"Out of memory: {first_line(error)}\nThese would help:{remedies}") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(f"The disk is full ({error}). Free some space, then continue with --resume.") from error


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    named = any(phrase in str(error) for phrase in ("can't allocate memory", "out of memory"))
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _memory_remedies(settings: Settings) -> Iterator[str]:
    model, mbs = settings.model, settings.data.mbs
    if mbs != 1:
        yield f"--mbs {mbs // 2 if mbs else 1} (the loss stays the same)"
    if not model.gradient_checkpointing:
        yield "--gradient-checkpointing (the loss stays the same)"
    if settings.fast.plain:
        yield "dropping --plain (the loss stays the same)"
    if settings.trainer.shards:
        yield "more --devices or --num-nodes (the loss stays the same)"
    elif not (model.use_8bit or model.device_map) and settings.optimizer.kind.works_on_shards:
        yield "--strategy fsdp2 with several --devices (the loss stays the same)"
    if not model.device_map and settings.trainer.strategy == "auto" and settings.trainer.world_size == 1:
        yield "--set model.device_map=auto, with several GPUs (the loss stays the same)"
    if model.full:
        if not model.freeze_vision and not model.train_vision:
            yield "--freeze-vision"
        if not settings.trainer.shards and not settings.optimizer.kind.needs_bitsandbytes:
            yield "--set optimizer.name=paged_adamw_8bit"
        yield "dropping --full, to train a LoRA adapter"
    elif not model.use_4bit and settings.trainer.strategy != "deepspeed":
        yield "--use-4bit" + (" in place of --use-8bit" if model.use_8bit else "")
    yield f"a --max-image-tokens below {model.max_image_tokens}"

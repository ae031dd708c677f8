"""Turns the failures that users can mend into messages. `check` tries the same remedies for too little memory."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from vlm_finetune.config import Settings
from vlm_finetune.errors import RunError, first_line
from vlm_finetune.models.precision import bf16_is_fast, compute_dtype, device_type
from vlm_finetune.models.spec import load_spec

FEWEST_IMAGE_TOKENS = 64
NODE_DEVICES = 8


@dataclass(frozen=True)
class Remedy:
    flags: str
    settings: dict[str, Any]
    """What the flags set, by path."""
    harm: str | None = None
    """Why the loss changes. None where it stays the same."""

    def __str__(self) -> str:
        return f"{self.flags} ({self.harm or 'the loss stays the same'})"


@contextmanager
def explained_failures(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory: {first_line(error)}\n{_memory_advice(settings)}") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(f"The disk is full ({error}). Free some space, then continue with --resume.") from error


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


def memory_remedies(settings: Settings, half: str | None) -> Iterator[list[Remedy]]:
    """The least harmful first, each from its mildest form to its strongest. `half` is a precision to offer."""
    model, trainer, optimizer, mbs = settings.model, settings.trainer, settings.optimizer.kind, settings.data.mbs
    if settings.fast.plain:
        yield [Remedy("dropping --plain", {"fast.plain": False})]
    if mbs != 1:
        yield [Remedy(f"--mbs {rows}", {"data.mbs": rows}) for rows in _halves(mbs or 2, 1)]
    if not model.gradient_checkpointing:
        yield [Remedy("--gradient-checkpointing", {"model.gradient_checkpointing": True})]
    if not (model.use_8bit or model.device_map) and optimizer.works_on_shards:
        yield _sharding(settings)
    if half:
        harm = "arithmetic is in 16 bits" + ", in which some models overflow" * (half == "fp16")
        yield [Remedy(f"--precision {half}", {"model.precision": half}, harm)]
    if model.full and not trainer.shards and not optimizer.needs_bitsandbytes:
        name = "paged_adamw_8bit"
        yield [Remedy(f"--set optimizer.name={name}", {"optimizer.name": name}, "the optimizer's state is rounded")]
    if model.full and not model.freeze_vision and not model.train_vision:
        yield [Remedy("--freeze-vision", {"model.freeze_vision": True}, "the vision side is not trained")]
    if model.train_vision and not model.full:
        yield [Remedy("dropping --train-vision", {"model.train_vision": False}, "the tower is not trained")]
    if smaller := list(_smaller_weights(settings)):
        yield smaller
    if budgets := _halves(model.max_image_tokens, FEWEST_IMAGE_TOKENS):
        harm = "images lose detail"
        yield [Remedy(f"--max-image-tokens {each}", {"model.max_image_tokens": each}, harm) for each in budgets]


def _sharding(settings: Settings) -> list[Remedy]:
    trainer = settings.trainer
    flag, strategy = ("", {}) if trainer.shards else ("--strategy fsdp2 ", {"trainer.strategy": "fsdp2"})
    first = trainer.devices * (2 if trainer.shards or trainer.world_size == 1 else 1)
    counts = [first << doublings for doublings in range(3) if first << doublings <= NODE_DEVICES]
    if not counts:
        nodes = trainer.num_nodes * (2 if trainer.shards else 1)
        return [Remedy(f"{flag}--num-nodes {nodes}", strategy | {"trainer.num_nodes": nodes})]
    return [Remedy(f"{flag}--devices {count}", strategy | {"trainer.devices": count}) for count in counts]


def _smaller_weights(settings: Settings) -> Iterator[Remedy]:
    model = settings.model
    if model.full:
        yield Remedy("dropping --full", {"model.full": False}, "only a LoRA adapter is trained")
    if not model.use_4bit and settings.trainer.strategy != "deepspeed":
        old = "--full" if model.full else model.quantisation_flag
        changes = {"model.use_4bit": True} | ({"model.full": False, "model.use_8bit": False} if old else {})
        harm = "only a LoRA adapter is trained, and " * model.full + "the frozen weights are rounded"
        yield Remedy("--use-4bit" + (f" in place of {old}" if old else ""), changes, harm)


def _halves(number: int, least: int) -> list[int]:
    half = max(number // 2, least)
    return [half, *_halves(half, least)] if number > least else []

"""Compares what a training run needs with the memory and the disk that it has, before any weights are loaded."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from rich.filesize import decimal

from vlm_finetune.commands.check.memory import estimate_memory, optimizer_bytes, state_bytes
from vlm_finetune.commands.check.shapes import Shapes, count_parameters
from vlm_finetune.config import Settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.devices import USABLE_SHARE, first_device, total_bytes
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.quantisation import is_prequantised
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import free_disk_bytes

_FP32 = 4
_WORTH_SHOWING_BYTES = 10**9


def memory_shortage(data: FinetuneDataModule, shapes: Shapes) -> str | None:
    """Return a sentence if the weights and the optimizer's state alone are larger than a device, or else None.

    Activations are left out, because they are only estimated, and the run measures them before step 1.
    """
    settings, config = data.settings, data.encoder.spec.config
    if is_prequantised(config):  # its outline has the unquantised sizes
        return None
    device = first_device(settings.trainer.accelerator)
    weights, state = state_bytes(
        settings, shapes, compute_dtype(settings.model.precision, device.type, config).itemsize
    )
    need, room = round(weights + (0 if settings.optimizer.name.startswith("paged") else state)), total_bytes(device)
    if settings.model.device_map and device.type == "cuda":
        room = sum(total_bytes(torch.device("cuda", number)) for number in range(torch.cuda.device_count()))
    if need <= room:
        return None
    return f"The weights and their optimizer state need {decimal(need)} on each device, which has {decimal(room)}."


def disk_facts(settings: Settings, shapes: Shapes, folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the plan's lines about the disk, if the run needs much of it. Raise `UserError` if it cannot finish."""
    total, trainable = count_parameters(shapes.outline)
    result = total * (_FP32 if settings.model.precision == "fp32" else 2) if settings.model.full else trainable * _FP32
    checkpoint = 0 if settings.checkpoint.disabled else trainable * (_FP32 + optimizer_bytes(settings.optimizer.name))
    # Beside the newest ones, there may be the best one and the one that is being written.
    least, most = result + checkpoint, result + (settings.checkpoint.keep + 2) * checkpoint
    if most < _WORTH_SHOWING_BYTES:
        return
    room = free_disk_bytes(folder)
    if least > room:
        without = f", or pass --disable-ckpt ({decimal(result)})" if result <= room else ""
        raise UserError(
            f"The run needs at least {decimal(least)} on disk, and {folder} has {decimal(room)} free. "
            f"Free some space, or choose an --output-dir on another disk{without}."
        )
    each = f", with {decimal(checkpoint)} for each checkpoint" if checkpoint else ""
    yield "Disk", f"up to {decimal(most)} of the {decimal(room)} that are free{each}"
    if most > room:
        yield "Warning", "A long run will fill the disk. Free some space, or lower checkpoint.keep."


def strategy_notes(data: FinetuneDataModule, shapes: Shapes, gpu_bytes: float) -> Iterator[str]:
    """Yield a note if the run shards a model that would fit on one GPU of this size, without checkpointing."""
    settings = data.settings
    if not settings.trainer.shards or settings.trainer.world_size == 1:
        return
    model = replace(settings.model, gradient_checkpointing=bool(settings.model.gradient_checkpointing))
    unsharded = replace(settings, model=model, trainer=replace(settings.trainer, strategy="ddp"))
    need = estimate_memory(data, shapes, "cuda", least=True, settings=unsharded)["total"]
    if need <= USABLE_SHARE * gpu_bytes:
        yield f"This run fits on one GPU (about {decimal(need)}). --strategy ddp is faster, since it sends no weights."

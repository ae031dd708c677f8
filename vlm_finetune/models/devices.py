"""Chooses the device that a run computes on, checks that this machine has it, and measures its memory."""

import gc
import sys
from collections.abc import Iterator

import psutil
import torch

from vlm_finetune.config.training import TrainerSettings

USABLE_SHARE = 0.85
"""The share of a GPU's memory that a run plans to use. The rest is for fragmentation and passes with more labels."""


def device_type(accelerator: str) -> str:
    """Return torch's device type ("cpu", "cuda" or "mps") for a value of `--accelerator`."""
    if accelerator == "gpu":
        return "mps" if torch.backends.mps.is_available() else "cuda"
    if accelerator != "auto":
        return accelerator
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def first_device(accelerator: str) -> torch.device:
    """Return the device that a single process uses for a value of `--accelerator`."""
    kind = device_type(accelerator)
    return torch.device(kind) if kind == "cpu" else torch.device(kind, 0)


def device_problems(settings: TrainerSettings) -> Iterator[str]:
    """Yield a message for each way in which the settings ask for devices that this machine lacks."""
    device = device_type(settings.accelerator)
    if device == "cuda" and torch.cuda.device_count() < settings.devices:
        yield (
            f"--devices {settings.devices} asks for more GPUs than the {torch.cuda.device_count()} that torch sees. "
            "Lower it, or pass --accelerator cpu."
        )
    if sys.platform == "win32" and settings.world_size > 1:
        yield "Several devices need Linux. Drop --devices and --num-nodes, or run under WSL."
    if device == "mps" and not torch.backends.mps.is_available():
        yield "--accelerator mps needs an Apple GPU, and torch sees none. Pass --accelerator cpu."
    elif device == "mps" and (settings.world_size > 1 or settings.strategy != "auto"):
        yield "An Apple GPU is one device. Drop --strategy and --devices, or pass --accelerator cpu."


def free_bytes(device: torch.device) -> int:
    """Return how many more bytes this process can put on the device. A CPU and an Apple GPU use the host's memory."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available + psutil.swap_memory().free)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def total_bytes(device: torch.device) -> int:
    """Return the size of the device's memory."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total + psutil.swap_memory().total)
    return int(torch.cuda.get_device_properties(device).total_memory)


def free_memory() -> None:
    """Give back the memory of a model that is no longer referred to, before the next one is loaded."""
    gc.collect()
    torch.cuda.empty_cache()

"""Tells glibc what to do with the memory that a model on a CPU frees."""

import ctypes
import platform
from typing import Any

from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.models.devices import device_type

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER = -1
_RETURNED_FROM_BYTES = 2**20


def suit_allocator_to_answering(flags: dict[str, Any]) -> None:
    suit_allocator(TrainerSettings(accelerator=flags.get("accelerator") or "auto"))


def suit_allocator(settings: TrainerSettings) -> None:
    """For the command's own processes only.

    Each step frees what the next one needs, and fresh pages cost time, so freed memory is kept. Sharded ranks return
    large blocks at once: glibc would not reuse a gathered layer's space, and a rank would outgrow the whole model.
    """
    if device_type(settings.accelerator) != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    set_option = ctypes.CDLL(None).mallopt
    if settings.shards and settings.world_size > 1:
        set_option(_M_MMAP_THRESHOLD, _RETURNED_FROM_BYTES)
    else:
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, _NEVER)

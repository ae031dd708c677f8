"""Configures glibc's memory allocator for a model that runs on a CPU."""

import ctypes
import platform

from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.models.devices import device_type

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER = -1
_RETURNED_FROM_BYTES = 2**20


def suit_allocator(settings: TrainerSettings) -> None:
    """Tell glibc whether to keep freed memory. This lasts for the whole process, so the Python API must not call it.

    Each step frees the memory that the next one needs, and fresh pages cost time, so freed memory is usually kept.
    With sharded weights, large blocks go back to the system at once. Otherwise glibc would not reuse the space of a
    gathered layer, and one rank would need more memory than the whole model.
    """
    if device_type(settings.accelerator) != "cpu" or platform.libc_ver()[0] != "glibc":
        return
    set_option = ctypes.CDLL(None).mallopt
    if settings.shards and settings.world_size > 1:
        set_option(_M_MMAP_THRESHOLD, _RETURNED_FROM_BYTES)
    else:
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, _NEVER)

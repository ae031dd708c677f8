"""Configures glibc's memory allocator for weights in the host's memory."""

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
    That is not so with sharded weights, which come and go layer by layer.
    """
    if device_type(settings.accelerator) != "cpu":
        return
    if settings.shards and settings.world_size > 1:
        return_large_blocks()
    else:
        _set_option(_M_MMAP_MAX, 0)
        _set_option(_M_TRIM_THRESHOLD, _NEVER)


def return_large_blocks() -> None:
    """Tell glibc to give large blocks back to the system as soon as they are freed.

    Otherwise it would not reuse the space of a freed layer, and a process could need more memory than the whole model.
    """
    _set_option(_M_MMAP_THRESHOLD, _RETURNED_FROM_BYTES)


def _set_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)

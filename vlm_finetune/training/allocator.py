"""Host memory for sharded ranks on a CPU."""

import ctypes
import platform

from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.models.precision import device_type

_M_MMAP_THRESHOLD = -3
_RETURNED_FROM_BYTES = 2**20


def suit_allocator(settings: TrainerSettings) -> None:
    """Have large blocks go back to the system when they are freed. For the command's own processes only.

    glibc would keep each gathered layer in its heap, and not reuse the space, so a rank would grow past the size of
    the whole model. Fresh pages cost time, so an unsharded run is left alone.
    """
    sharded_on_cpu = settings.shards and settings.world_size > 1 and device_type(settings.accelerator) == "cpu"
    if sharded_on_cpu and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _RETURNED_FROM_BYTES)

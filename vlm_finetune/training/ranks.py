"""How ranks agree with each other, and how none is left behind."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_finetune.errors import RunError

Value = TypeVar("Value")

_LAUNCHER_VARIABLE = "VLM_FINETUNE_LAUNCHER"


class AgreedFailure(RunError):
    """Raised on every rank at once, so one of them is enough to report it."""


def sum_over_ranks(device: torch.device, **values: Tensor | float) -> dict[str, float]:
    """One collective, and one wait for the device."""
    stacked = torch.stack([torch.as_tensor(value, dtype=torch.float32).to(device) for value in values.values()])
    if dist.is_initialized():
        dist.all_reduce(stacked)
    return dict(zip(values, stacked.tolist(), strict=True))


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def first_objection(objection: str | None) -> str | None:
    return next(filter(None, gather(objection)), None)


@contextmanager
def tied_to_launcher() -> Iterator[None]:
    """Ranks that Lightning starts from inside this block end when rank 0 does, even in the middle of a collective."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_LAUNCHER_VARIABLE] = str(os.getpid())
    elif launcher := os.environ.get(_LAUNCHER_VARIABLE):
        threading.Thread(target=_watch, args=(int(launcher),), daemon=True).start()
    try:
        yield
    finally:
        os.environ.pop(_LAUNCHER_VARIABLE, None)


def _watch(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)

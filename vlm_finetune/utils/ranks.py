"""How ranks agree with each other."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from lightning import Trainer
from torch import Tensor

from vlm_finetune.utils.errors import RunError, UserError

Value = TypeVar("Value")


class AgreedFailure(RunError):
    """Raised on every rank at once, so one of them is enough to report it."""


class AgreedUserError(AgreedFailure, UserError):
    pass


def sum_over_ranks(device: torch.device, **values: Tensor | float) -> dict[str, float]:
    """One collective, and one wait for the device."""
    stacked = torch.stack([to_device(torch.as_tensor(each, dtype=torch.float32), device) for each in values.values()])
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


def first_problem(problem: str | None) -> str | None:
    return next(filter(None, gather(problem)), None)


def in_turns(trainer: Trainer, load: Callable[[], Value]) -> Value:
    """A node's ranks call `load` one at a time, rank 0 last, so that its memory holds one whole model at most."""
    for turn in reversed(range(trainer.num_devices)):
        if turn == trainer.local_rank:
            loaded = load()
            gc.collect()
        trainer.strategy.barrier()
    return loaded


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that a GPU has queued."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def most_on_any_rank(count: int, device: torch.device) -> int:
    dist.all_reduce(most := torch.tensor(count, device=device), dist.ReduceOp.MAX)
    return int(most)

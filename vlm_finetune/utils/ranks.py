"""Exchanges values between the ranks of a run. Every rank must call these collectives, in the same order."""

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
    """Raised by every rank at the same time, so that only one of them needs to report it."""


class AgreedUserError(AgreedFailure, UserError):
    """Raised as an `AgreedFailure` when the cause is the user's input."""


def sum_over_ranks(device: torch.device, **values: Tensor | float) -> dict[str, float]:
    """Return the sum of each scalar over all ranks. It takes one all-reduce, and waits only once for the device."""
    stacked = torch.stack([to_device(torch.as_tensor(value, dtype=torch.float32), device) for value in values.values()])
    if dist.is_initialized():
        dist.all_reduce(stacked)
    return dict(zip(values, stacked.tolist(), strict=True))


def gather(value: Value) -> list[Value]:
    """Return the values of all ranks, in the order of the ranks. Every rank gets the same list."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def first_problem(problem: str | None) -> str | None:
    """Return the message of the lowest rank that has a problem, or None if no rank has one."""
    return next(filter(None, gather(problem)), None)


def in_turns(trainer: Trainer, load: Callable[[], Value]) -> Value:
    """Call `load` on one rank of a machine at a time, and return this rank's result.

    Rank 0 goes last. In this way, the machine's memory never contains more than one whole model.
    """
    for turn in reversed(range(trainer.num_devices)):
        if turn == trainer.local_rank:
            loaded = load()
            gc.collect()
        trainer.strategy.barrier()
    return loaded


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, without waiting for the work that a GPU has queued."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def most_on_any_rank(count: int, device: torch.device) -> int:
    """Return the largest `count` among all ranks."""
    most = torch.tensor(count, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)

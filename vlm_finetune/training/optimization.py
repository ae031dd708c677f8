"""Builds the optimizer and the learning-rate schedule."""

import math
import warnings
from functools import partial

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from vlm_finetune.config import Settings
from vlm_finetune.training.nemo import nemo_schedule
from vlm_finetune.utils.errors import UserError, first_line


def build_optimizer(parameters: list[nn.Parameter], settings: Settings) -> Optimizer:
    chosen = settings.optimizer
    # One fused update cannot mix sharded and whole tensors.
    groups = [[p for p in parameters if isinstance(p, DTensor) == sharded] for sharded in (False, True)]
    options = {"lr": settings.learning_rate, "weight_decay": chosen.weight_decay, **chosen.kind.options, **chosen.extra}
    can_fuse = all(parameter.device.type in ("cpu", "cuda") for parameter in parameters)
    if chosen.canonical_name in ("adamw", "adam") and can_fuse and not {"foreach", "differentiable"} & options.keys():
        options.setdefault("fused", True)
    try:
        return chosen.upstream()([{"params": group} for group in groups if group], **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The optimizer refuses its settings: {first_line(error)}") from error


def build_schedule(optimizer: Optimizer, settings: Settings, total_steps: int) -> LRScheduler:
    if settings.nemo.schedule:
        return nemo_schedule(optimizer, settings.nemo, total_steps)
    schedule = settings.schedule
    warmup = schedule.warmup_steps or math.ceil(schedule.warmup_fraction * total_steps)
    return LambdaLR(optimizer, partial(learning_rate_factor, schedule.name, warmup, total_steps))


def fast_forward(schedule: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # those steps were an earlier run's
        for _ in range(steps):
            schedule.step()


def learning_rate_factor(name: str, warmup: int, total: int, completed: int) -> float:
    """For the step after `completed` ones. No step has a rate of zero, which would waste it."""
    if completed < warmup:
        return (completed + 1) / (warmup + 1)
    progress = (completed - warmup) / max(total - warmup, 1)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[name]

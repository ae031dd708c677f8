"""Builds the optimizer and the learning-rate schedule, from the settings or from a user's factories."""

import copy
import inspect
import math
import warnings
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from lightning import Trainer
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.config.training import ScheduleSettings
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.loading import unwrap
from vlm_finetune.training.distributed.zero import require_elementwise
from vlm_finetune.training.nemo import nemo_schedule
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.terminal import counted
from vlm_finetune.utils.user_code import user_errors

RATE_KEYS = ("lr", "initial_lr")
"""The entries of a parameter group that the schedule sets. A resume computes them again, and does not load them."""


def vision_rates(model: PreTrainedModel, settings: Settings) -> dict[str, float]:
    """Return the peak learning rate of each trained vision weight that does not take the run's rate, by its name.

    --vision-lr sets them all. Without it, only weights that are trained whole beside an adapter get a rate of their
    own, because a rate that suits LoRA's small matrices is too high for them. A user's optimizer chooses for itself.
    """
    chosen, trained = settings.optimizer, _trained_vision(model)
    if chosen.vision_lr is not None:
        if not trained:
            raise UserError(
                "--vision-lr is the rate of the vision tower and the connector, and this run trains neither. "
                "Add --train-vision-layers, or drop --vision-lr."
            )
        return dict.fromkeys(trained, chosen.vision_lr)
    if chosen.factory is not None or chosen.connector_lr_share == 1:
        return {}
    whole = [name for name in trained if ".modules_to_save." in name]
    return dict.fromkeys(whole, chosen.connector_lr_share * settings.learning_rate)


def _trained_vision(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the trained parameters of the vision tower and the connector, by name."""
    return {name: parameter for name, parameter in vision_parameters(model).items() if parameter.requires_grad}


def logged_groups(optimizer: Optimizer, model: PreTrainedModel) -> dict[str, int]:
    """Return the number of the parameter group whose learning rate each metric reports, by the metric's name.

    `vision_lr` is there only if vision weights are trained. It follows the connector, if the tower has another rate.
    """
    trained = _trained_vision(model)
    if not trained:
        return {"lr": 0}
    last_name, last = list(trained.items())[-1]  # the connector comes after the tower
    for number, group in enumerate(optimizer.param_groups):
        # ZeRO-3 leaves only the names in a group, and a user's own groups may have only the parameters.
        if last_name in group.get("param_names", ()) or last in set(group["params"]):
            return {"lr": 0, "vision_lr": number}
    return {"lr": 0}


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], settings: Settings, own_rates: Mapping[str, float] | None = None
) -> Optimizer:
    """Return the optimizer for the trainable parameters, which are given by their names.

    The parameters that `own_rates` names come last, in groups with that "lr".

    `optimizer.factory` gets a list of groups in torch's form, each with the lists "params" and "param_names". It may
    pass them on to an optimizer, or sort the parameters into groups of its own.
    """
    own_rates, groups = own_rates or {}, []
    # One fused update cannot mix sharded and whole tensors.
    kinds = {name: (own_rates.get(name), isinstance(value, DTensor)) for name, value in parameters.items()}
    for rate, is_sharded in product([None, *dict.fromkeys(own_rates.values())], (False, True)):
        if names := [name for name, kind in kinds.items() if kind == (rate, is_sharded)]:
            group: dict[str, Any] = {"params": [parameters[name] for name in names], "param_names": names}
            groups.append(group if rate is None else group | {"lr": rate})
    factory = settings.optimizer.factory
    if factory is None:
        return _built_in_optimizer(groups, settings)
    with user_errors("optimizer.factory"):
        optimizer = factory(groups, lr=settings.learning_rate) if _gets_lr_setting(settings) else factory(groups)
    _check_custom_optimizer(optimizer, parameters, settings)
    return optimizer


def _built_in_optimizer(groups: list[dict[str, Any]], settings: Settings) -> Optimizer:
    chosen = settings.optimizer
    options = {"lr": settings.learning_rate, "weight_decay": chosen.weight_decay, **chosen.kind.options, **chosen.extra}
    can_fuse = all(parameter.device.type in ("cpu", "cuda") for group in groups for parameter in group["params"])
    if chosen.canonical_name in ("adamw", "adam") and can_fuse and not {"foreach", "differentiable"} & options.keys():
        options.setdefault("fused", True)
    try:
        return chosen.upstream()(groups, **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The optimizer refuses its settings: {first_line(error)}") from error


def _gets_lr_setting(settings: Settings) -> bool:
    """Tell whether the factory is called with `lr=`, which happens only where the user has given it no rate of its own.

    That is so for a function whose `lr` has no default, and for an optimizer class without a bound `lr` under --lr.
    """
    factory = settings.optimizer.factory
    if isinstance(factory, partial) and "lr" not in factory.keywords:
        factory = factory.func
    argument = inspect.signature(factory).parameters.get("lr") if factory else None
    if argument is None:
        return False
    return argument.default is argument.empty or (isinstance(factory, type) and settings.optimizer.lr is not None)


def _check_custom_optimizer(optimizer: object, parameters: Mapping[str, nn.Parameter], settings: Settings) -> None:
    """Raise a `UserError` unless a factory's result can train exactly these parameters under the chosen strategy."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer.factory must return a torch.optim.Optimizer, and it returned a {name}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UserError(
            "LBFGS computes the loss several times in a step, which is not supported. Use another optimizer."
        )
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    missing = [name for name, parameter in parameters.items() if parameter not in optimized]
    if missing:
        raise UserError(
            f"optimizer.factory leaves out {len(missing)} of the trainable weights, such as {missing[0]}. "
            "Put each weight into a group. A group with lr=0 stays as it is."
        )
    if len(optimized) > len(parameters):
        raise UserError("optimizer.factory adds parameters that are not the model's. Use only those that it is given.")
    if settings.trainer.strategy == "deepspeed":
        require_elementwise(optimizer)
    if settings.trainer.shards and settings.model.full and type(optimizer).__module__.startswith("bitsandbytes"):
        raise UserError(f"The optimizer {name} cannot update the weights that FSDP2 shards. Use --strategy ddp.")


def make_scheduler(optimizer: Optimizer, settings: Settings, total_steps: int) -> LRScheduler:
    """Return the scheduler that the settings choose. The built-in ones scale each group's own learning rate."""
    schedule = settings.schedule
    if schedule.factory is not None:
        with user_errors("schedule.factory"):
            return _checked_scheduler(schedule.factory(optimizer, total_steps), "schedule.factory")
    if settings.nemo.schedule:
        return nemo_schedule(optimizer, settings.nemo, total_steps)
    warmup = warmup_steps(schedule, total_steps)
    return LambdaLR(optimizer, partial(learning_rate_factor, schedule.name, warmup, total_steps))


def warmup_steps(schedule: ScheduleSettings, total_steps: int) -> int:
    """Return the number of steps over which a built-in schedule raises the learning rate to its peak."""
    return schedule.warmup_steps or math.ceil((schedule.warmup_fraction or 0) * total_steps)


def _checked_scheduler(scheduler: object, source: str) -> LRScheduler:
    if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
        raise UserError(
            f"{source} must give an LRScheduler whose rates depend on the step alone, so that a resumed run can "
            f"compute them again. It gave a {type(scheduler).__name__}."
        )
    return scheduler


def learning_rate_factor(name: str, warmup: int, total: int, completed: int) -> float:
    """Return the share of the peak learning rate to use after `completed` steps.

    No step gets a rate of zero, which would waste it.
    """
    if completed < warmup:
        return (completed + 1) / (warmup + 1)
    progress = (completed - warmup) / max(total - warmup, 1)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[name]


class Schedule:
    """Sets the learning rates of a Trainer's optimizer at each step.

    It uses the scheduler that `configure_optimizers` returned, or else the one that the settings choose. A checkpoint
    does not store the scheduler. A resumed run replays it instead, and so may have another length or other rates.

    Create it after the optimizer, and before Lightning loads a checkpoint into that optimizer.
    """

    def __init__(self, trainer: Trainer) -> None:
        if len(trainer.optimizers) != 1:
            raise UserError("configure_optimizers must return one optimizer. Use parameter groups for several rates.")
        self._optimizer, self._returned = trainer.optimizers[0], trainer.lr_scheduler_configs
        self._first_rates = [
            {key: copy.deepcopy(group[key]) for key in RATE_KEYS if key in group}
            for group in self._optimizer.param_groups
        ]
        self._schedulers: list[tuple[LRScheduler, int]] = []
        """Each scheduler, with the number of optimizer steps between two of its own steps."""
        self._completed_steps = 0

    def start(self, settings: Settings, total_steps: int, steps_per_epoch: int, completed_steps: int) -> None:
        """Set the rates for the step after `completed_steps`."""
        for group, rates in zip(self._optimizer.param_groups, self._first_rates, strict=True):
            group.pop("initial_lr", None)  # Lightning's own strategies load both rates from a checkpoint
            group.update(rates)
        for config in self._returned:
            period = config.frequency * (steps_per_epoch if config.interval == "epoch" else 1)
            self._schedulers.append((_checked_scheduler(config.scheduler, "configure_optimizers"), period))
        if not self._returned:
            self._schedulers.append((make_scheduler(self._optimizer, settings, total_steps), 1))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # an earlier run made these steps
            for _ in range(completed_steps):
                self.step()

    def step(self) -> None:
        """Move on to the rates of the next optimizer step."""
        self._completed_steps += 1
        for scheduler, period in self._schedulers:
            if self._completed_steps % period == 0:
                scheduler.step()


def describe_rates(optimizer: Optimizer) -> str:
    """Return the learning rates of the optimizer's groups in words, as they are before a schedule scales them."""
    rates = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
    texts = list(dict.fromkeys("automatic" if rate is None else f"{float(rate):g}" for rate in rates))
    return f"learning rate {texts[0]}" if len(texts) == 1 else f"learning rates {' and '.join(texts)}"


def describe_optimization(outline: nn.Module, settings: Settings, total_steps: int) -> str:
    """Return the plan's words about the learning rates. `outline` is the trainable model on the meta device.

    A user's factories are called here on stand-ins for the weights, so their errors appear before the model loads.
    """
    own_rates = vision_rates(unwrap(outline), settings)
    if settings.optimizer.factory is None and settings.schedule.factory is None:
        part = "the connector" if settings.optimizer.vision_lr is None else "the vision side"
        others = "".join(f", and {rate:g} for {part}" for rate in set(own_rates.values()))
        warmup = 0 if settings.nemo.schedule else warmup_steps(settings.schedule, total_steps)
        warming = f", after a warm-up of {counted(warmup, 'step')}" if warmup else ""
        return f"learning rate {settings.learning_rate:g}{others}{warming}"
    device = "meta" if settings.model.full else "cpu"  # a whole model would not fit into memory
    stand_ins = {
        name: nn.Parameter(torch.zeros(parameter.shape, device=device))
        for name, parameter in unwrap(outline).named_parameters()
        if parameter.requires_grad
    }
    optimizer = make_optimizer(stand_ins, settings, own_rates)
    scheduler = make_scheduler(optimizer, settings, total_steps)
    text = describe_rates(optimizer)
    if settings.optimizer.factory is not None:
        text += f" from optimizer.factory ({type(optimizer).__name__})"
        if settings.optimizer.lr is not None and not _gets_lr_setting(settings):
            text += " and not from --lr"
    if settings.schedule.factory is not None:
        text += f", changed by schedule.factory ({type(scheduler).__name__})"
    return text

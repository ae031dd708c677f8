"""Chooses the batch size, the length, the warm-up and the learning rate of a run that names none.

The rules need facts about the training rows, so they apply after the scan. docs/training.md states them for users,
and docs/benchmarks.md has the measurements behind their constants.
"""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any

from vlm_finetune.config.settings import DECLARED, Settings

SMALLEST_BATCH, LARGEST_BATCH = 4, 16
FEWEST_EPOCHS, MOST_EPOCHS = 3, 6
WANTED_STEPS_PER_EPOCH, WANTED_STEPS = 60, 360
WANTED_STEPS_PER_BROAD_EPOCH = 30
WARMUP_FRACTION = 0.1
BEST_LORA_RATE, AT_WIDTH, AT_ALPHA = 1e-3, 576, 32
"""The best learning rate that we measured, with that model's width and that adapter's alpha."""

RULE_INPUTS = (
    *("data.dataset", "data.config", "data.split", "data.mix", "data.val_fraction", "data.gbs"),
    *("model.name", "model.full", "lora.", "objective.", "optimizer.name", "optimizer.factory"),
)
"""The starts of the paths of the settings that the rules depend on."""
REPLACED_BY = {"trainer.max_epochs": "trainer.max_steps", "schedule.warmup_fraction": "schedule.warmup_steps"}
"""For a value that a rule chooses, the other setting with which a user can decide the same thing."""


def chosen_defaults(settings: Settings, rows: int, width: int, is_broad: bool) -> dict[str, Any]:
    """Return the value that a rule gives to each setting that was left open, by the setting's path.

    Args:
        settings: The run's settings, which are not changed.
        rows: The number of training rows.
        width: The hidden size of the language model.
        is_broad: Whether the rows ask many different questions. The model then needs what it knows already, and long
            training at a high rate would make it forget that.
    """
    has_rule_for_rate = _has_rule_for_rate(settings) and not is_broad
    chosen: dict[str, Any] = {}
    if settings.data.gbs is None:
        chosen["data.gbs"] = _batch_size(settings, rows, is_broad)
    if settings.trainer.max_epochs is None and settings.trainer.max_steps is None:
        batch_size = settings.data.gbs or chosen["data.gbs"]
        chosen["trainer.max_epochs"] = _epochs(settings, math.ceil(rows / batch_size), is_broad)
    if settings.optimizer.lr is None and settings.optimizer.factory is None:
        chosen["optimizer.lr"] = _learning_rate(settings, width) if has_rule_for_rate else settings.learning_rate
    has_our_schedule = settings.schedule.factory is None and not settings.nemo.schedule
    if has_our_schedule and settings.schedule.warmup_fraction is None and settings.schedule.warmup_steps is None:
        has_our_rate = "optimizer.lr" in chosen and has_rule_for_rate
        chosen["schedule.warmup_fraction"] = WARMUP_FRACTION if has_our_rate else 0.0
    return chosen


def unchanged_choices(settings: Any) -> dict[str, Any]:
    """Return the values, by path, that a rule has chosen and that these settings, or this recipe, still have.

    A value that the user has edited since then is the user's own.
    """
    recorded = settings.chosen_by_rule.items()
    return {path: value for path, value in recorded if path in DECLARED and attrgetter(path)(settings) == value}


def with_values(settings: Settings, values: dict[str, Any]) -> Settings:
    """Return a copy of the settings with these values, which are given by their paths."""
    for path, value in values.items():
        section, name = path.split(".")
        settings = replace(settings, **{section: replace(getattr(settings, section), **{name: value})})
    return settings


def _batch_size(settings: Settings, rows: int, is_broad: bool) -> int:
    """Return a power of two that gives a small dataset enough steps in each epoch. No device stays without a row."""
    size = LARGEST_BATCH
    if settings.objective.needs.is_supervised:
        steps = WANTED_STEPS_PER_BROAD_EPOCH if is_broad else WANTED_STEPS_PER_EPOCH
        size = min(max(2 ** round(math.log2(rows / steps)), SMALLEST_BATCH), LARGEST_BATCH)
    return max(size, settings.trainer.world_size)


def _epochs(settings: Settings, steps_per_epoch: int, is_broad: bool) -> int:
    """Return the number of epochs that comes nearest to the wanted number of steps, within the limits."""
    if is_broad or not settings.objective.needs.is_supervised:
        return FEWEST_EPOCHS
    return min(max(round(WANTED_STEPS / steps_per_epoch), FEWEST_EPOCHS), MOST_EPOCHS)


def _learning_rate(settings: Settings, width: int) -> float:
    """Return the peak learning rate, rounded to two digits.

    A wider model and a larger alpha each make one step change the outputs more, so they get a lower rate.
    """
    rate = BEST_LORA_RATE * min(1.0, math.sqrt(AT_WIDTH / width)) * min(1.0, AT_ALPHA / settings.lora.alpha)
    return float(f"{rate:.2g}")


def _has_rule_for_rate(settings: Settings) -> bool:
    """Return whether this is the kind of run that the rate was measured on: supervised, with plain LoRA and Adam.

    PEFT's further options, such as rsLoRA, PiSSA or `modules_to_save`, change how far one step moves the model.
    """
    is_plain_lora = not settings.model.full and not settings.lora.extra
    is_adam = settings.optimizer.factory is None and "adam" in settings.optimizer.name
    return settings.objective.needs.is_supervised and is_plain_lora and is_adam

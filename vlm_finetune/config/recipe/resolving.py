"""From a recipe, flags and overrides to one recipe, for the command line and for Python alike."""

import copy
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fiddle as fdl

from vlm_finetune.config import Settings
from vlm_finetune.config.aliases import ACCUMULATION, ALIASES, ROWS_A_DEVICE, SCRIPTS_ROWS_A_DEVICE, settings_of
from vlm_finetune.config.objective import NamedReward
from vlm_finetune.config.recipe.building import Recipe, build_settings, default_recipe
from vlm_finetune.config.recipe.inheriting import inherit
from vlm_finetune.config.recipe.loading import load_recipe
from vlm_finetune.config.recipe.overrides import apply_override, set_value, spell_out_mix
from vlm_finetune.config.types import conforms
from vlm_finetune.utils.errors import UserError


def resolve_recipe(
    base: str | Recipe | None, flags: dict[str, Any], overrides: Sequence[str | tuple[str, Any]]
) -> Recipe:
    """`flags` are by their names, such as `--gbs`. An override is `PATH=VALUE`, or a path with its value."""
    values = settings_of(flags)
    named = values.keys() | {each.partition("=")[0].strip() if isinstance(each, str) else each[0] for each in overrides}
    base = base or (default_recipe() if named & {"data.dataset", "data.mix", "model.init_from"} else "quickstart")
    original = load_recipe(base) if isinstance(base, str) else base
    if not isinstance(original, fdl.Config) or fdl.get_callable(original) is not Settings:
        raise UserError(f"A recipe is a name, a file, or a config from default_recipe(), not {type(base).__name__}.")
    recipe = copy.deepcopy(original)
    is_saved = isinstance(base, str) and base.endswith(".json")
    if is_saved:
        # A saved recipe repeats its run in a new folder, or with --resume continues it where it lies.
        recipe.checkpoint.resume = False
        recipe.output_dir = str(Path(str(base)).parent) if values.get("checkpoint.resume") else None
    if values.pop(ACCUMULATION, None) and "data.gbs" in named:
        raise UserError("--gradient_accumulation_steps and --gbs both set the rows of a step. Keep one.")
    for each in [*values.items(), *overrides]:
        apply_override(recipe, each) if isinstance(each, str) else set_value(recipe, *each)
    spell_out_mix(recipe)
    if "evaluation.monitor" in named and recipe.evaluation.monitor == "loss" and recipe.checkpoint.result == "auto":
        recipe.checkpoint.result = "best"  # the settings alone cannot tell `--monitor loss` from the default
    if recipe.model.init_from and not (is_saved and original.model.init_from):  # that one has inherited already
        inherit(recipe, named)
    is_trusted = "model.trust_remote_code" in named and recipe.model.trust_remote_code  # not on the file's own word
    if is_saved and "objective.rewards" not in named and not is_trusted:
        _refuse_saved_code(recipe.objective.rewards, str(base))
    aliased = settings_of({flag: value for flag, value in flags.items() if flag in ALIASES})
    if "data.gbs" not in named and aliased.keys() & {ROWS_A_DEVICE, ACCUMULATION}:
        # The scripts count a step as rows a device, times accumulation, times devices.
        settings, before = build_settings(recipe, check_conflicts=False), original.data
        accumulation = aliased.get(ACCUMULATION) or max(before.gbs // (before.mbs or before.gbs), 1)
        recipe.data.mbs = settings.data.mbs or SCRIPTS_ROWS_A_DEVICE
        recipe.data.gbs = recipe.data.mbs * accumulation * settings.trainer.world_size
    return recipe


def _refuse_saved_code(rewards: Any, path: str) -> None:
    rewards = rewards if conforms(rewards, list[str]) else []  # anything else is refused for its type
    if files := [reward.source for reward in map(NamedReward.parse, rewards) if reward.is_code]:
        again = shlex.join(word for reward in rewards for word in ("--reward", reward))
        raise UserError(
            f"{path} names the reward {files[0]}, which is code. To run it, name it again with {again}, "
            "or pass --trust-remote-code."
        )

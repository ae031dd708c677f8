"""Combines a recipe, flags and overrides into one recipe, for the command line and for Python alike."""

import copy
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm_finetune.config.aliases import (
    ACCUMULATION,
    ALIASES,
    DEFAULT_ROWS_PER_DEVICE,
    ROWS_PER_DEVICE,
    settings_of,
)
from vlm_finetune.config.defaults import LARGEST_BATCH, REPLACED_BY, RULE_INPUTS, unchanged_choices
from vlm_finetune.config.integrations import DEFAULT_WANDB_PROJECT
from vlm_finetune.config.objective import NamedReward
from vlm_finetune.config.recipe.building import Recipe, build_settings, check_sections, default_recipe, is_recipe
from vlm_finetune.config.recipe.components import SavedCode, absolute_reference, code_in, load_component
from vlm_finetune.config.recipe.inheriting import inherit
from vlm_finetune.config.recipe.loading import load_recipe, load_saved_code, saved_code
from vlm_finetune.config.recipe.overrides import apply_override, set_value, spell_out_mix
from vlm_finetune.config.types import conforms
from vlm_finetune.utils.errors import UserError, raise_together

Override = str | tuple[str, Any]
"""Either the text `PATH=VALUE`, or a path with its value."""


def resolve_recipe(base: str | Recipe | None, flags: dict[str, Any], overrides: Sequence[Override]) -> Recipe:
    """Return a new recipe: `base`, changed first by the flags and then by the overrides, with the user's code loaded.

    Args:
        base: What --recipe takes, or a config. None stands for the defaults, or for the quickstart if no data is named.
        flags: The values of the flags that were given, by names such as `--gbs`.
        overrides: What --set was given, in order.
    """
    values = settings_of(flags)
    named = named_paths(flags, overrides)
    base = base or (default_recipe() if named & {"data.dataset", "data.mix", "model.init_from"} else "quickstart")
    original = load_recipe(base) if isinstance(base, str) else base
    if not is_recipe(original):
        raise UserError(f"A recipe is a name, a file, or a config from default_recipe(), not {type(base).__name__}.")
    check_sections(original)
    recipe = changed_recipe(original, {})
    reference = base if isinstance(base, str) else ""
    is_saved = reference.endswith(".json")
    if is_saved:
        # A saved recipe repeats its run in a new folder. With --resume, it continues the run in the recipe's folder.
        recipe.checkpoint.resume = False
        recipe.output_dir = str(Path(reference).parent) if values.get("checkpoint.resume") else None
        _reopen_chosen_values(recipe, named, is_resumed=bool(values.get("checkpoint.resume")))

    if values.pop(ACCUMULATION, None) and "data.gbs" in named:
        raise UserError("--gradient_accumulation_steps and --gbs both set the rows of a step. Keep one.")
    for override in [*values.items(), *overrides]:
        if isinstance(override, str):
            apply_override(recipe, override)
        else:
            set_value(recipe, *override)
    spell_out_mix(recipe)
    if "objective.factory" in named:
        recipe.objective.summary = None  # a saved summary describes the factory that has just been replaced
    if "evaluation.monitor" in named and recipe.evaluation.monitor == "loss" and recipe.checkpoint.result == "auto":
        recipe.checkpoint.result = "best"  # the settings alone cannot tell `--monitor loss` from the default
    if os.environ.get("WANDB_SWEEP_ID") and "wandb.project" not in named:  # `wandb agent` has started this run
        recipe.wandb.project = os.environ.get("WANDB_PROJECT") or recipe.wandb.project or DEFAULT_WANDB_PROJECT

    # A saved recipe cannot declare itself trusted: only the user's flag counts.
    is_trusted = recipe.model.trust_remote_code is True and (not is_saved or "model.trust_remote_code" in named)
    raise_together(_load_code(recipe, reference, named, is_trusted))
    if is_trusted and recipe.checkpoint.resume and isinstance(recipe.output_dir, str):
        _restore_code(recipe, Path(recipe.output_dir).expanduser(), named)
    if recipe.model.init_from and not (is_saved and original.model.init_from):  # a saved one has inherited already
        inherit(recipe, named, is_trusted)
    if "data.collate_fn" in code_in(recipe):
        recipe.model.max_stretch = None  # such a run pads no image, and later commands learn that from its recipe
    if "data.gbs" not in named:
        _apply_batch_aliases(recipe, original, flags)
    return recipe


def named_paths(flags: dict[str, Any], overrides: Sequence[Override]) -> set[str]:
    """Return the paths of the settings that these flags and overrides set."""
    return settings_of(flags).keys() | {_path_of(override) for override in overrides}


def changed_recipe(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """Return a copy of the recipe with these values, by path."""
    # The user's code is shared and not copied, since it may not allow copying.
    changed = copy.deepcopy(recipe, {id(code): code for code in code_in(recipe).values()})
    for path, value in values.items():
        set_value(changed, path, value)
    return changed


def _reopen_chosen_values(recipe: Recipe, named: set[str], is_resumed: bool) -> None:
    """Clear the values that a rule chose for a saved recipe, where the new flags replace them or change the rule.

    Otherwise `--recipe RUN/recipe.json --full` would train all weights at the rate that was chosen for LoRA.
    """
    if not conforms(recipe.chosen_by_rule, dict):  # it is refused for its type later
        return
    recipe.chosen_by_rule = unchanged_choices(recipe)
    changes_the_rules = not is_resumed and any(path.startswith(RULE_INPUTS) for path in named)
    for path in list(recipe.chosen_by_rule):
        if changes_the_rules or path in named or REPLACED_BY.get(path) in named:
            set_value(recipe, path, None)
            del recipe.chosen_by_rule[path]


def _path_of(override: Override) -> str:
    return override.partition("=")[0].strip() if isinstance(override, str) else override[0]


def _load_code(recipe: Recipe, reference: str, named: set[str], is_trusted: bool) -> Iterator[str]:
    """Put a `Component` in place of each piece of the user's code, and yield a message for each that cannot be used.

    Args:
        recipe: The recipe, which is changed.
        reference: How the recipe was named, or "" if it was given as a config.
        named: The paths of the settings that flags and overrides have set.
        is_trusted: Whether the code that a saved recipe records may run.
    """
    recipe_file = absolute_reference(reference) if ".py" in reference else reference or None
    for path, given in code_in(recipe).items():
        try:
            if isinstance(given, SavedCode):
                set_value(recipe, path, load_saved_code(path, given, is_trusted, reference))
            else:
                set_value(recipe, path, load_component(path, given, None if path in named else recipe_file))
        except UserError as error:
            yield str(error)
    if reference.endswith(".json") and "objective.rewards" not in named and not is_trusted:
        yield from _saved_reward_problems(recipe.objective.rewards, reference)


def _restore_code(recipe: Recipe, run: Path, named: set[str]) -> None:
    """Add the code that a trusted run has recorded to the recipe that resumes it, unless the recipe has its own."""
    if (run / "recipe.json").is_file():
        for path, saved in saved_code(run / "recipe.json").items():
            if path not in named and path not in code_in(recipe):
                set_value(recipe, path, load_saved_code(path, saved, True, run))


def _saved_reward_problems(rewards: Any, reference: str) -> Iterator[str]:
    """Yield a message if one of the rewards in a saved recipe is the user's code."""
    rewards = rewards if conforms(rewards, list[str]) else []  # anything else is refused for its type
    files = [reward.source for reward in map(NamedReward.parse, rewards) if reward.is_code]
    if files:
        again = shlex.join(word for reward in rewards for word in ("--reward", reward))
        yield (
            f"{reference} names the reward {files[0]}, which is code. To run it, name it again with {again}, "
            "or pass --trust-remote-code."
        )


def _apply_batch_aliases(recipe: Recipe, original: Recipe, flags: dict[str, Any]) -> None:
    """Set the batch sizes as transformers' scripts count them: rows per device, times accumulation, times devices."""
    aliased = settings_of({flag: value for flag, value in flags.items() if flag in ALIASES})
    if aliased.keys() & {ROWS_PER_DEVICE, ACCUMULATION}:
        settings, before = build_settings(recipe, check_conflicts=False), original.data
        rows = before.gbs or LARGEST_BATCH
        accumulation = aliased.get(ACCUMULATION) or max(rows // (before.mbs or rows), 1)
        recipe.data.mbs = settings.data.mbs or DEFAULT_ROWS_PER_DEVICE
        recipe.data.gbs = recipe.data.mbs * accumulation * settings.trainer.world_size
        recipe.chosen_by_rule = {path: value for path, value in settings.chosen_by_rule.items() if path != "data.gbs"}

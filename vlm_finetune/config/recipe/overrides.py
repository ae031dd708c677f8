"""Applies flags and `--set PATH=VALUE` to a recipe."""

from functools import reduce
from typing import Any

import fiddle as fdl

from vlm_finetune.config.mix import KEYS, Entry, as_entry, declared_key, names_of
from vlm_finetune.config.recipe.building import Recipe
from vlm_finetune.config.section import OpenSection
from vlm_finetune.config.settings import DECLARED, Settings
from vlm_finetune.config.types import conforms, parse
from vlm_finetune.utils.errors import UserError, raise_together, suggestion


def set_value(recipe: Recipe, path: str, value: Any) -> None:
    """Set the setting at a dotted path. Raise a `UserError` that suggests a path if there is no such setting."""
    *parents, name = path.split(".")
    if parents[:2] == ["data", "mix"]:
        _mix_entry(recipe, parents[2:], name)[name] = value
        return
    if path not in DECLARED and _open_section(path) is None:
        same_name = [other for other in DECLARED if other.rpartition(".")[2] == name]
        hint = f"Did you mean {' or '.join(same_name)}?" if same_name else suggestion(path, DECLARED)
        raise UserError(f"There is no setting {path}. {hint}")
    setattr(reduce(getattr, parents, recipe), name, value)


def apply_override(recipe: Recipe, override: str) -> None:
    """Apply one `PATH=VALUE`. A value of the wrong type is refused later, when the recipe is built."""
    path, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"--set takes PATH=VALUE, such as lora.rank=8, not {override!r}.")
    path = path.strip()
    set_value(recipe, path, parse(text, _annotation(recipe, path)))


def spell_out_mix(recipe: Recipe) -> None:
    """Turn each `DATASET=WEIGHT` of `data.mix` into a dict, whose meaning does not depend on the working directory.

    A value of the wrong type is left as it is, for validation to refuse.
    """
    if recipe.data.mix and conforms(recipe.data.mix, DECLARED["data.mix"].annotation):
        recipe.data.mix = [as_entry(given) for given in recipe.data.mix]


def _mix_entry(recipe: Recipe, names: list[str], key: str) -> Entry:
    """Return the entry of `data.mix` that the path `data.mix.NAME.KEY` refers to. `names` should be `[NAME]`."""
    raise_together(DECLARED["data.mix"].problems(recipe.data.mix))
    spell_out_mix(recipe)
    entries = recipe.data.mix or []
    first, *others = names_of(recipe.data.dataset, entries)
    if names == [first]:
        raise UserError(f"{first} is --dataset itself. Set data.{key}, or pass its flag.")
    if len(names) != 1 or names[0] not in others:
        known = f"NAME is one of: {', '.join(others)}" if others else "Pass --mix first"
        raise UserError(f"--set data.mix.NAME.SETTING is for one dataset of --mix. {known}.")
    declared_key(names[0], key)
    return entries[others.index(names[0])]


def _open_section(path: str) -> type[OpenSection] | None:
    """Return the section of `path` if that section takes a library's arguments, as `trainer` does."""
    parent, _, name = path.rpartition(".")
    section = Settings.subsections().get(parent)
    return section if name.isidentifier() and section and issubclass(section, OpenSection) else None


def _annotation(recipe: Recipe, path: str) -> Any:
    """Return the type in which the text of `--set PATH=...` is read."""
    if path in DECLARED:
        return str | None if DECLARED[path].about.is_code else DECLARED[path].annotation
    parent, _, name = path.rpartition(".")
    if path.startswith("data.mix.") and name in KEYS:
        return KEYS[name].annotation
    if section := _open_section(path):
        return section.collect(**fdl.ordered_arguments(getattr(recipe, parent))).extra_annotations().get(name, Any)
    return Any

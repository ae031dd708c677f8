"""Converts a recipe to and from plain JSON, the format of `recipe.json` and of `--print-recipe`."""

import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import fiddle as fdl

from vlm_finetune.config import Settings
from vlm_finetune.config.migrations import RECIPE_VERSION, upgrade_recipe
from vlm_finetune.config.recipe.building import Recipe, default_recipe
from vlm_finetune.config.recipe.components import CODE_SETTINGS, SavedCode, code_in, load_component
from vlm_finetune.config.recipe.overrides import set_value
from vlm_finetune.utils.errors import UserError

CLASS_KEY = "$class"
# A JSON recipe is data. These are the only classes that it can have built.
_TRUSTED_MODULES = tuple(f"lightning.pytorch.{kind}." for kind in ("loggers", "callbacks", "profilers"))


def to_json(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as a JSON object. The user's own code is recorded by its name and digest."""
    document: dict[str, Any] = {"format_version": RECIPE_VERSION}
    for name, value in fdl.ordered_arguments(recipe).items():
        document[name] = dict(fdl.ordered_arguments(value)) if name in Settings.subsections() else value
    for path, given in code_in(recipe).items():
        section, name = path.split(".")
        saved = given if isinstance(given, SavedCode) else load_component(path, given).saved
        document[section][name] = saved.to_json()
    return dict(_encode(document))


def from_json(document: dict[str, Any], *, with_objects: bool) -> Recipe:
    """Return the recipe that a JSON object describes. Each piece of the user's own code becomes a `SavedCode`.

    Unless `with_objects` is set, the settings that name a class, such as loggers, are left out and nothing is imported.
    """
    values = dict(document)
    version = values.pop("format_version", RECIPE_VERSION)
    if not isinstance(version, int) or version > RECIPE_VERSION:
        raise UserError(f"The recipe has format version {version}, from a newer release. Upgrade vlm-finetune.")
    for section in Settings.subsections():
        if isinstance(values.get(section), dict):
            values |= {f"{section}.{name}": value for name, value in values.pop(section).items()}
    recipe = default_recipe()
    for path, value in upgrade_recipe(values, version).items():
        if path in CODE_SETTINGS and value is not None:
            set_value(recipe, path, SavedCode.from_json(path, value))
        elif with_objects or not _names_class(value):
            set_value(recipe, path, _decode(value))
    return recipe


def opens_as_json(document: Any) -> bool:
    """Return whether --recipe accepts this saved recipe, which it does not if the recipe names a user's own class."""
    if isinstance(document, dict):
        names_own_class = CLASS_KEY in document and not document[CLASS_KEY].startswith(_TRUSTED_MODULES)
        return not names_own_class and all(map(opens_as_json, document.values()))
    return not isinstance(document, list) or all(map(opens_as_json, document))


def _encode(value: Any) -> Any:
    if isinstance(value, fdl.Config):
        target = fdl.get_callable(value)
        return {CLASS_KEY: f"{target.__module__}.{target.__qualname__}", **_encode(fdl.ordered_arguments(value))}
    if isinstance(value, dict):
        return {str(key): _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"The recipe contains {value!r}, which cannot be saved. Write it as fiddle.Config(Class, ...).")


def _names_class(value: Any) -> bool:
    if isinstance(value, dict):
        return CLASS_KEY in value or any(map(_names_class, value.values()))
    return isinstance(value, list) and any(map(_names_class, value))


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    arguments = {key: _decode(item) for key, item in value.items() if key != CLASS_KEY}
    return fdl.Config(_trusted_class(str(value[CLASS_KEY])), **arguments) if CLASS_KEY in value else arguments


def _trusted_class(name: str) -> type:
    """Import and return one of Lightning's loggers, callbacks or profilers. Raise a `UserError` for any other name."""
    if name.startswith(_TRUSTED_MODULES):
        with suppress(ImportError, AttributeError, ValueError):
            target = pkgutil.resolve_name(name)
            if isinstance(target, type) and f"{target.__module__}.".startswith(_TRUSTED_MODULES):
                return target
    raise UserError(
        f"The recipe names {name}. A JSON recipe can only name Lightning's own loggers, callbacks and profilers: "
        "pass the Python recipe that the run was made from."
    )

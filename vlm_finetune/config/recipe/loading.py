"""Loads a recipe by its name, from a Python file, or from a run folder."""

import json
from pathlib import Path

from vlm_finetune.config import Settings
from vlm_finetune.config.recipe.building import Recipe, build_settings, check_sections, is_recipe
from vlm_finetune.config.recipe.components import Component, SavedCode, code_in, load_component
from vlm_finetune.config.recipe.overrides import set_value
from vlm_finetune.config.recipe.serialization import from_json
from vlm_finetune.utils.errors import UserError, suggestion
from vlm_finetune.utils.kept_rows import with_kept_rows
from vlm_finetune.utils.terminal import warn_once
from vlm_finetune.utils.user_code import blamed_on, run_file

DEFAULT_FUNCTION = "recipe"


def shipped_recipes() -> dict[str, Path]:
    """Return the files of the recipes that come with the package, by name."""
    package = Path(__file__).parents[2]
    in_wheel, in_checkout = package / "recipes", package.parent / "recipes"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_recipe(reference: str) -> Recipe:
    """Load the recipe that is named as `NAME`, `FILE.py`, `FILE.py:FUNCTION` or `RUN/recipe.json`."""
    if reference.endswith(".json"):
        return _read_json(Path(reference), with_objects=True)
    file, _, function = reference.rpartition(":")
    if file.endswith(".py"):
        return _run_python(Path(file), function)
    if reference.endswith(".py"):
        return _run_python(Path(reference), DEFAULT_FUNCTION)
    shipped = shipped_recipes()
    if path := shipped.get(reference.replace("-", "_")):
        return _run_python(path, DEFAULT_FUNCTION)
    raise UserError(f"There is no recipe named {reference}. {suggestion(reference, shipped)}")


def saved_settings(path: Path) -> Settings:
    """Return the settings in a run's `recipe.json`, without loggers, callbacks and the user's code. No code is run."""
    recipe = _read_json(path, with_objects=False)
    for setting in code_in(recipe):
        set_value(recipe, setting, None)
    return build_settings(recipe, check_conflicts=False)


def saved_code(path: Path) -> dict[str, SavedCode]:
    """Return what a run's `recipe.json` records about the user's code, by the setting's path. No code is run."""
    return code_in(_read_json(path, with_objects=False))


def load_saved_code(path: str, saved: SavedCode, is_trusted: bool, source: Path | str) -> Component:
    """Run the code that a saved recipe records for the setting `path`, or raise a `UserError` unless it is trusted.

    Args:
        path: The setting, such as `model.family`.
        saved: The record of the code.
        is_trusted: Whether the user has passed --trust-remote-code.
        source: The run or the recipe that has the record. Messages name it.
    """
    if not (is_trusted and (saved.file or saved.recipe)):
        raise UserError(
            f"{source} uses your own code, {saved.name}, as {path}. A saved run never runs code unless you ask. "
            + saved.advice(path)
        )
    given = saved.file or code_in(load_recipe(str(saved.recipe))).get(path)
    if given is None:
        raise UserError(f"The recipe {saved.recipe} no longer sets {path}. {SavedCode(saved.name).advice(path)}")
    component = load_component(path, given, saved.recipe)
    warn_if_changed(path, saved, component, source)
    return component


def warn_if_changed(path: str, saved: SavedCode, component: Component, source: Path | str) -> None:
    """Warn if `component` is not the code that `source` has recorded for the setting `path`."""
    if saved.digest not in (None, component.saved.digest):
        warn_once(f"The code of {path}, {component.saved.name}, differs from the {saved.name} that {source} used.")


def _read_json(path: Path, *, with_objects: bool) -> Recipe:
    try:
        document = json.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"The recipe {path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise UserError(f"The recipe {path} must contain one JSON object, like the output of --print-recipe.")
    return from_json(with_kept_rows(document, path.expanduser().absolute().parent), with_objects=with_objects)


def _run_python(path: Path, function: str) -> Recipe:
    path = path.expanduser()
    if not path.is_file():
        raise UserError(f"The recipe file {path} does not exist.")
    make_recipe = run_file(path).get(function)
    if not callable(make_recipe):
        raise UserError(f"{path} has no function {function}(). Name the function to call, as in {path}:my_recipe.")
    with blamed_on(path):
        recipe: Recipe = make_recipe()
    if not is_recipe(recipe):
        raise UserError(f"{path}: {function}() must return the config that vlm_finetune.default_recipe() gives.")
    check_sections(recipe)
    return recipe

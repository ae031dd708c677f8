"""Finds a recipe by name, in a Python file or in a run folder."""

import json
import runpy
from pathlib import Path

import fiddle as fdl

from vlm_finetune.config import Settings
from vlm_finetune.config.recipe.building import Recipe
from vlm_finetune.config.recipe.serialization import from_json
from vlm_finetune.utils.errors import UserError, raise_together, suggestion
from vlm_finetune.utils.kept_rows import with_kept_rows
from vlm_finetune.utils.user_code import blamed_on

DEFAULT_FUNCTION = "recipe"


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[2]
    in_wheel, in_checkout = package / "recipes", package.parent / "recipes"
    return {path.stem: path for path in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("*.py"))}


def load_recipe(reference: str) -> Recipe:
    """`NAME`, `FILE.py`, `FILE.py:FUNCTION` or `RUN/recipe.json`."""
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
    """The settings in a run's `recipe.json`, without its loggers and callbacks. No code named in it runs."""
    settings: Settings = fdl.build(_read_json(path, with_objects=False))
    raise_together(settings.value_problems())
    return settings


def _read_json(path: Path, *, with_objects: bool) -> Recipe:
    try:
        document = json.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"The recipe {path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise UserError(f"The recipe {path} must hold one JSON object, like the output of --print-recipe.")
    return from_json(with_kept_rows(document, path.expanduser().absolute().parent), with_objects=with_objects)


def _run_python(path: Path, function: str) -> Recipe:
    path = path.expanduser()
    if not path.is_file():
        raise UserError(f"The recipe file {path} does not exist.")
    with blamed_on(path):
        make = runpy.run_path(str(path)).get(function)
        recipe = make() if callable(make) else None
    if not callable(make):
        raise UserError(f"{path} has no function {function}(). Name the function to call, as in {path}:my_recipe.")
    if not isinstance(recipe, fdl.Config) or fdl.get_callable(recipe) is not Settings:
        raise UserError(f"{path}: {function}() must return the config that vlm_finetune.default_recipe() gives.")
    return recipe

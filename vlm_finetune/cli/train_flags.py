"""The training flags, which the settings declare, and the recipe that they resolve to."""

import argparse
import copy
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from vlm_finetune.cli.aliases import ACCUMULATION, add_aliases, apply_batch_aliases, with_aliases
from vlm_finetune.config import Settings
from vlm_finetune.config.section import Declared
from vlm_finetune.errors import UserError

if TYPE_CHECKING:
    from vlm_finetune.recipe import Recipe

_FLAGGED = [declared for declared in Settings.all_declared() if declared.about.flag]
_GROUPS = {"": "run", "optimizer": "training", "trainer": "training", "checkpoint": "run", "fast": "fast path"}


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    recipe = parser.add_argument_group("recipe (flags override the recipe, and --set overrides both)")
    recipe.add_argument("--recipe", metavar="RECIPE", help="NAME, FILE.py[:FUNCTION] or RUN/recipe.json")
    recipe.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="Any setting, such as lora.rank=8; repeatable"
    )
    recipe.add_argument("--print-recipe", action="store_true", help="Print the resolved recipe and stop")
    groups: dict[str, Any] = {}
    for declared in _FLAGGED:
        section = declared.path.rpartition(".")[0]
        title = _GROUPS.get(section, section)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(declared.about.flag, dest=declared.path, default=None, **flag_options(declared))
    add_aliases(parser)


def flag_options(declared: Declared) -> dict[str, Any]:
    kind, help = declared.annotation, declared.about.help.replace("%", "%%")
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if kind is bool:
        return {"action": "store_true", "help": help}
    if declared.default is not None:
        help += f" (default: {declared.default})"
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "help": help}
    return {"type": kind, "metavar": declared.about.metavar or {int: "N", float: "X"}.get(kind, "TEXT"), "help": help}


def resolve_recipe(arguments: argparse.Namespace) -> "Recipe":
    from vlm_finetune.recipe import apply_override, default_recipe, load_recipe, set_value

    flags = {each.path: value for each in _FLAGGED if (value := getattr(arguments, each.path)) is not None}
    flags = with_aliases(flags, arguments)
    overridden = {override.partition("=")[0].strip() for override in arguments.set}
    if arguments.recipe:
        recipe = load_recipe(arguments.recipe)
    elif "data.dataset" in flags.keys() | overridden:
        recipe = default_recipe()
    else:
        recipe = load_recipe("quickstart")
    if (arguments.recipe or "").endswith(".json"):
        # A saved recipe repeats its run in a new folder, or with --resume continues it where it lies.
        recipe.checkpoint.resume = False
        recipe.output_dir = str(Path(arguments.recipe).parent) if flags.get("checkpoint.resume") else None
    sets_step_size = "data.gbs" in flags.keys() | overridden
    if flags.pop(ACCUMULATION, None) and sets_step_size:
        raise UserError("--gradient_accumulation_steps and --gbs both set the rows of a step. Keep one.")
    original = copy.deepcopy(recipe)
    for path, value in flags.items():
        set_value(recipe, path, value)
    for override in arguments.set:
        apply_override(recipe, override)
    if not sets_step_size:
        apply_batch_aliases(recipe, original, arguments)
    return recipe

"""The flags that the settings declare, for training and for the commands that open a saved run."""

import argparse
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from vlm_finetune.config.aliases import ALIASES, FLAGS, boolean
from vlm_finetune.config.run_flags import WEIGHTS, checked_flags
from vlm_finetune.config.section import Declared

if TYPE_CHECKING:
    from vlm_finetune.config.recipe import Recipe

_GROUPS = {"": "run", "optimizer": "training", "trainer": "training", "checkpoint": "run", "fast": "fast path"}


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    recipe = parser.add_argument_group("recipe (flags override the recipe, and --set overrides both)")
    recipe.add_argument("--recipe", metavar="RECIPE", help="NAME, FILE.py[:FUNCTION] or RUN/recipe.json")
    recipe.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="Any setting, such as lora.rank=8; repeatable"
    )
    recipe.add_argument("--print-recipe", action="store_true", help="Print the resolved recipe and stop")
    groups: dict[str, Any] = {}
    for flag, declared in FLAGS.items():
        section = declared.path.rpartition(".")[0]
        title = _GROUPS.get(section, section)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(flag, dest=flag, default=None, **flag_options(declared))
    for flag, (read, _) in ALIASES.items():
        optional_value: dict[str, Any] = {"nargs": "?", "const": True} if read is boolean else {}
        parser.add_argument(flag, dest=flag, type=read, help=argparse.SUPPRESS, **optional_value)


def flag_options(declared: Declared) -> dict[str, Any]:
    kind, help = declared.annotation, declared.about.help.replace("%", "%%")
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if declared.about.is_code:
        kind = str
    if kind is bool:
        return {"action": "store_true", "help": help}
    if get_origin(kind) is list:
        return {"action": "append", "metavar": declared.about.metavar, "help": help}
    if declared.default is not None:
        help += f" (default: {declared.default})"
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "help": help}
    return {"type": kind, "metavar": declared.about.metavar or {int: "N", float: "X"}.get(kind, "TEXT"), "help": help}


def resolve_recipe(arguments: argparse.Namespace) -> "Recipe":
    from vlm_finetune.config.recipe import resolving

    flags = {name: value for name, value in vars(arguments).items() if name.startswith("--") and value is not None}
    return resolving.resolve_recipe(arguments.recipe, flags, arguments.set)


def add_run_flags(parser: argparse.ArgumentParser, own: list[Declared]) -> None:
    parser.add_argument("run", metavar="RUN", help="A training run's --output-dir, or an adapter or a model")
    for group, flags in ((parser, own), (parser.add_argument_group("weights"), WEIGHTS)):
        for declared in flags:
            group.add_argument(str(declared.about.flag), default=None, **flag_options(declared))


def given_flags(arguments: argparse.Namespace, own: list[Declared]) -> dict[str, Any]:
    """Checked here too, so that a wrong value does not wait for the libraries to load."""
    return checked_flags({each.keyword: getattr(arguments, each.keyword) for each in WEIGHTS + own}, WEIGHTS + own)

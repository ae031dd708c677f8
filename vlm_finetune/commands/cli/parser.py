"""Parses the command line. The flags come from the declarations of the settings."""

import argparse
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, Union, get_args, get_origin

from vlm_finetune import __version__
from vlm_finetune.config.aliases import ALIASES, FLAGS, boolean
from vlm_finetune.config.run_flags import WEIGHTS, checked_flags
from vlm_finetune.config.section import Declared
from vlm_finetune.utils.errors import UserError

_DATA_FLAGS = {
    *("--dataset", "--dataset-config", "--split", "--eval-dataset", "--eval-split", "--image-root", "--recipe"),
    *("--image-column", "--question-column", "--answer-column", "--dataset_name", "--dataset_subset"),
}
_HELP_TITLES = {"": "run", "optimizer": "training", "trainer": "training", "checkpoint": "run", "fast": "fast path"}
"""The title under which `--help` lists the flags of a section, where it is not the section's name."""


class Command(NamedTuple):
    """Represents one command of the program, such as `train`."""

    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]
    """Runs the command, and returns its exit status."""


class _Store(argparse.Action):
    """Stores a flag's value. A later flag replaces an earlier one, unless it names data.

    A repeated flag of that kind is refused, because the user would think that both datasets are used.
    """

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        first = getattr(namespace, self.dest, value)
        if flag in _DATA_FLAGS and first not in (self.default, value):
            advice = "Keep one. In training, --mix adds a further dataset" if flag == "--dataset" else "Keep one"
            parser.error(f"{flag} is given twice, as {first} and as {value}, and takes one value. {advice}.")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Parses arguments, raises `UserError` for wrong ones, and suggests the nearest flag for an unknown one.

    It also takes the two forms in which `wandb agent` passes parameters: `--PATH=VALUE` for `--set PATH=VALUE`,
    and `--SWITCH=True` or `--SWITCH=False`.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **arguments)
        self._switches: dict[str, tuple[str, bool]] = {}
        """For each switch, the attribute of the result that it sets, and the value that it stands for."""
        self.register("action", None, _Store)
        self.register("action", "store_true", partial(self._new_switch, means=True))
        self.register("action", "store_false", partial(self._new_switch, means=False))
        self.add_argument("--version", action="version", version=f"vlm-finetune {__version__}")
        self.add_argument("--verbose", action="store_true", help="Show the libraries' own logs and warnings")

    def _new_switch(
        self, option_strings: list[str], dest: str, means: bool, default: Any = False, **more: Any
    ) -> argparse.Action:
        self._switches |= dict.fromkeys(option_strings, (dest, means))
        return _Store(option_strings, dest, nargs=0, default=default, **more)

    def parse(self, words: list[str]) -> argparse.Namespace:
        """Return the parsed arguments, or raise a `UserError`."""
        words, switched = self._take_switches(words)
        arguments, unknown = self.parse_known_args(words)
        vars(arguments).update(switched)
        for word in unknown:
            flag, equals, _ = word.partition("=")
            is_path = flag.startswith("--") and "." in flag
            if not (is_path and equals and "set" in arguments):
                self._refuse_unknown(flag, can_be_set=is_path and "set" in arguments)
            arguments.set = [*arguments.set, word.removeprefix("--")]
        return arguments

    def _take_switches(self, words: list[str]) -> tuple[list[str], dict[str, bool]]:
        """Return the words without the values of switches, and the value of each switch that is given.

        To argparse, a switch takes no value. With an optional one, `evaluate --plain RUN` would take RUN as its value.
        """
        remaining, switched = [], {}
        for word in words:
            flag, equals, text = word.partition("=")
            if flag in self._switches:
                attribute, means = self._switches[flag]
                try:
                    switched[attribute] = boolean(text) == means if equals else means
                except argparse.ArgumentTypeError as error:
                    self.error(f"argument {flag}: {error}")
            remaining.append(flag if flag in self._switches else word)
        return remaining, switched

    def _refuse_unknown(self, flag: str, can_be_set: bool) -> NoReturn:
        if flag.endswith((".tar", ".tar.gz", ".tgz")):
            self.error(f"Unknown argument {flag}. Put a pattern of shards in quotes, or the shell expands it.")
        if can_be_set:
            self.error(f"Unknown argument {flag}. Give a setting as {flag}=VALUE, with an equals sign.")
        known = [word.strip("[],") for word in self.format_help().split() if word.strip("[").startswith("--")]
        nearest = get_close_matches(flag.replace("_", "-"), known, n=1)
        self.error(f"Unknown argument {flag}." + (f" Did you mean {nearest[0]}?" if nearest else ""))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee {self.prog} --help.")


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `train`, which `check` takes too. The result has each value under its flag, such as `--gbs`."""
    recipe = parser.add_argument_group("recipe (flags override the recipe, and --set overrides both)")
    recipe.add_argument("--recipe", metavar="RECIPE", help="NAME, FILE.py[:FUNCTION] or RUN/recipe.json")
    recipe.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="PATH=VALUE",
        help="Any setting, such as lora.rank=8; repeatable, and the same as --PATH=VALUE",
    )
    recipe.add_argument("--print-recipe", action="store_true", help="Print the resolved recipe and stop")
    groups: dict[str, Any] = {}
    for flag, declared in FLAGS.items():
        section = declared.path.rpartition(".")[0]
        title = _HELP_TITLES.get(section, section)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        groups[title].add_argument(flag, dest=flag, default=None, **_flag_options(declared))
        if declared.annotation == bool | None:  # without either flag, the run decides
            groups[title].add_argument(
                f"--no-{flag[2:]}", dest=flag, default=None, action="store_false", help=f"Turn {flag} off"
            )
    for flag, (read, _) in ALIASES.items():
        optional_value: dict[str, Any] = {"nargs": "?", "const": True} if read is boolean else {}
        parser.add_argument(flag, dest=flag, type=read, help=argparse.SUPPRESS, **optional_value)


_RUN_HELP = "A training run's --output-dir, or an adapter or a model"
_OTHER_MODELS_HELP = "; also a Hub id, or the URL of a server with OpenAI's chat API"


def add_run_flags(parser: argparse.ArgumentParser, flags: list[Declared]) -> None:
    """Add the arguments of a command that opens a saved run: RUN, its `flags`, and those that choose the weights."""
    may_ask_others = any(declared.keyword == "served_model" for declared in flags)
    parser.add_argument("run", metavar="RUN", help=_RUN_HELP + (_OTHER_MODELS_HELP if may_ask_others else ""))
    for group, members in ((parser, flags), (parser.add_argument_group("weights"), WEIGHTS)):
        for declared in members:
            group.add_argument(str(declared.about.flag), default=None, **_flag_options(declared))


def given_run_flags(arguments: argparse.Namespace, flags: list[Declared]) -> dict[str, Any]:
    """Return the values of the flags from `add_run_flags` that were given, by keyword.

    The command checks them again. They are checked here so that a wrong value is reported before the libraries load.
    """
    known = WEIGHTS + flags
    return checked_flags({flag.keyword: getattr(arguments, flag.keyword) for flag in known}, known)


def _flag_options(declared: Declared) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a setting's flag."""
    kind, help = declared.annotation, declared.about.help.replace("%", "%%")
    if declared.about.is_code:
        kind = str
    if get_origin(kind) in (Union, UnionType):
        kind = next(option for option in get_args(kind) if option is not NoneType)
    if kind is bool:
        return {"action": "store_true", "help": help}
    if get_origin(kind) is list:
        return {"action": "append", "metavar": declared.about.metavar, "help": help}
    if declared.default is not None:
        help += f" (default: {declared.default})"
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "help": help}
    return {"type": kind, "metavar": declared.about.metavar or {int: "N", float: "X"}.get(kind, "TEXT"), "help": help}

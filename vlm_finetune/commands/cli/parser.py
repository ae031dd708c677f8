"""An argument parser whose errors suggest the nearest flag."""

import argparse
from difflib import get_close_matches
from typing import Any, NoReturn

from vlm_finetune import __version__
from vlm_finetune.utils.errors import UserError

_DATA_FLAGS = {
    *("--dataset", "--dataset-config", "--split", "--eval-dataset", "--eval-split", "--image-root", "--recipe"),
    *("--image-column", "--question-column", "--answer-column", "--dataset_name", "--dataset_subset"),
}


class _Store(argparse.Action):
    """A later flag replaces an earlier one, except where it names data: the user would think that both are used."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if flag in _DATA_FLAGS and (first := getattr(namespace, self.dest, value)) not in (self.default, value):
            mend = "Keep one" + ". In training, --mix adds a further dataset" * (flag == "--dataset")
            parser.error(f"{flag} is given twice, as {first} and as {value}, and takes one value. {mend}.")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **arguments)
        self.register("action", None, _Store)
        self.add_argument("--version", action="version", version=f"vlm-finetune {__version__}")
        self.add_argument("--verbose", action="store_true", help="Show the libraries' own logs and warnings")

    def parse(self, words: list[str]) -> argparse.Namespace:
        arguments, unknown = self.parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            if flag.endswith((".tar", ".tar.gz", ".tgz")):
                self.error(f"Unknown argument {flag}. Put a pattern of shards in quotes, or the shell expands it.")
            known = [word.strip("[],") for word in self.format_help().split() if word.strip("[").startswith("--")]
            nearest = get_close_matches(flag.replace("_", "-"), known, n=1)
            self.error(f"Unknown argument {flag}." + (f" Did you mean {nearest[0]}?" if nearest else ""))
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee {self.prog} --help.")

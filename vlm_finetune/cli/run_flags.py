"""The arguments of the commands that open a saved run."""

import argparse
from typing import Any

from vlm_finetune.cli.train_flags import flag_options
from vlm_finetune.config.run_flags import WEIGHTS, checked_flags
from vlm_finetune.config.section import Declared


def add_run_flags(parser: argparse.ArgumentParser, own: list[Declared]) -> None:
    parser.add_argument("run", metavar="RUN", help="A training run's --output-dir, or an adapter or a model")
    for group, flags in ((parser, own), (parser.add_argument_group("weights"), WEIGHTS)):
        for declared in flags:
            group.add_argument(str(declared.about.flag), default=None, **flag_options(declared))


def given_flags(arguments: argparse.Namespace, own: list[Declared]) -> dict[str, Any]:
    """Checked here too, so that a wrong value does not wait for the libraries to load."""
    return checked_flags({each.keyword: getattr(arguments, each.keyword) for each in WEIGHTS + own}, WEIGHTS + own)

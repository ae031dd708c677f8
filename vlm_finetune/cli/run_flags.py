"""The arguments of the commands that open a saved run."""

import argparse
from typing import TYPE_CHECKING

from vlm_finetune.cli.libraries import load_libraries
from vlm_finetune.cli.train_flags import flag_options
from vlm_finetune.config.run_flags import ANSWERING, WEIGHTS, checked_flags

if TYPE_CHECKING:
    from vlm_finetune.saved_runs.saved_run import SavedRun


def add_run_flags(parser: argparse.ArgumentParser, answers: bool) -> None:
    parser.add_argument("run", metavar="RUN", help="A training run's --output-dir, or an adapter or a model")
    if answers:
        parser.add_argument("--dataset", metavar="DATASET", help="Hub id, file or folder")
    for title, flags in {"rows and generation": ANSWERING if answers else [], "weights": WEIGHTS}.items():
        group = parser.add_argument_group(title)
        for declared in flags:
            group.add_argument(str(declared.about.flag), default=None, **flag_options(declared))


def opened_run(arguments: argparse.Namespace) -> "SavedRun":
    flags = checked_flags(vars(arguments), WEIGHTS + ANSWERING)
    load_libraries(arguments)
    from vlm_finetune.saved_runs.saved_run import SavedRun

    return SavedRun.open(arguments.run, **flags)

"""The flags of the commands that open a finished run."""

import argparse
from typing import TYPE_CHECKING, get_args

from vlm_finetune.cli.libraries import load_libraries
from vlm_finetune.cli.train_flags import flag_options
from vlm_finetune.config import Settings
from vlm_finetune.config.model import Precision

if TYPE_CHECKING:
    from vlm_finetune.saved_runs.saved_run import ChosenRows, SavedRun

# A flag whose `dest` is a dotted path replaces that setting of the run.


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The --output-dir of a training run")
    group = parser.add_argument_group("weights")
    group.add_argument("--checkpoint", metavar="STEP", help="A kept checkpoint's step, or best; by default the result")
    group.add_argument("--model", dest="model.name", metavar="MODEL", help="Where the base model is, if it has moved")
    group.add_argument("--precision", dest="model.precision", choices=get_args(Precision), help="By default the run's")
    group.add_argument(
        "--trust-remote-code",
        dest="model.trust_remote_code",
        action="store_true",
        help="Run the Python code that the model or the run folder names",
    )


def add_generation_flags(parser: argparse.ArgumentParser, default_limit: str) -> None:
    rows = parser.add_argument_group("rows")
    rows.add_argument("--dataset", metavar="DATASET", help="Hub id, file or folder")
    rows.add_argument("--dataset-config", metavar="NAME", help="The subset of a Hub dataset")
    rows.add_argument("--split", metavar="SPLIT", help="The split, or a slice such as test[:100]")
    rows.add_argument("--image-root", metavar="DIR", help="The folder that the image paths of --dataset start from")
    for declared in Settings.all_declared():
        if declared.about.on_saved_runs:
            rows.add_argument(declared.about.flag, dest=declared.path, default=None, **flag_options(declared))
    group = parser.add_argument_group("generation")
    group.add_argument(
        "--max-new-tokens",
        dest="evaluation.max_new_tokens",
        type=positive,
        metavar="N",
        help=f"The longest answer; by default {default_limit}",
    )
    group.add_argument(
        "--batch-size", dest="evaluation.batch_size", type=positive, metavar="N", help="Rows generated together"
    )
    group.add_argument("--accelerator", dest="trainer.accelerator", choices=("auto", "gpu", "cpu", "mps"))
    group.add_argument("--cache-dir", dest="fast.cache_dir", metavar="DIR", help="Where vision features are kept")
    group.add_argument(
        "--plain", dest="fast.plain", action="store_true", help="The stock forward pass: no cache, no sharing"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text}")
    return int(text)


def opened_run(arguments: argparse.Namespace) -> "SavedRun":
    load_libraries(arguments)
    from vlm_finetune.saved_runs.saved_run import open_run

    settings = {name: value for name, value in vars(arguments).items() if "." in name}
    return open_run(arguments.run, arguments.checkpoint, settings)


def chosen_rows(arguments: argparse.Namespace) -> "ChosenRows":
    from vlm_finetune.saved_runs.saved_run import ChosenRows

    return ChosenRows(arguments.dataset, arguments.dataset_config, arguments.split, arguments.image_root)

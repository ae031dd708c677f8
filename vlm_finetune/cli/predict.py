"""`predict`."""

import argparse
from pathlib import Path

from vlm_finetune.cli.run_flags import add_generation_flags, add_run_flags, chosen_rows, opened_run
from vlm_finetune.errors import UserError

SUMMARY = "Answer the rows of a dataset, a folder of images, or one question"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FILE.jsonl", help="With --dataset: each row, with its prediction added")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="Print the answer about this image; repeatable"
    )
    add_generation_flags(parser, "512")
    add_run_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dataset and arguments.image:
        raise UserError("--dataset and --image both give the input. Keep one.")
    if bool(arguments.dataset) != bool(arguments.output):
        raise UserError("--dataset and --output go together. The answer to --image or --prompt alone is printed.")
    if not (arguments.dataset or arguments.image or getattr(arguments, "data.prompt")):
        raise UserError("There is nothing to answer. Pass --dataset and --output, or --image, or --prompt.")
    saved, limit = opened_run(arguments), getattr(arguments, "evaluation.max_new_tokens")
    from vlm_finetune.inference.predict import predict_one, predict_rows

    if not arguments.dataset:
        return predict_one(saved, arguments.image, limit)
    # Not inherited from the run: unless it is asked for, every input row gets its line.
    saved.settings.data.skip_bad_rows = bool(getattr(arguments, "data.skip_bad_rows"))
    output = Path(arguments.output).expanduser()
    return predict_rows(saved, chosen_rows(arguments), output, limit)

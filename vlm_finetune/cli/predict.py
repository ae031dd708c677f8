"""`predict`."""

import argparse
from pathlib import Path

from vlm_finetune.cli.run_flags import add_run_flags, opened_run
from vlm_finetune.errors import UserError

SUMMARY = "Answer the rows of a dataset, a folder of images, or one question"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FILE.jsonl", help="With --dataset: each row, with its prediction added")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="Print the answer about this image; repeatable"
    )
    add_run_flags(parser, answers=True)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dataset and arguments.image:
        raise UserError("--dataset and --image both give the input. Keep one.")
    if bool(arguments.dataset) != bool(arguments.output):
        raise UserError("--dataset and --output go together. The answer to --image or --prompt alone is printed.")
    if not (arguments.dataset or arguments.image or arguments.prompt):
        raise UserError("There is nothing to answer. Pass --dataset and --output, or --image, or --prompt.")
    saved = opened_run(arguments)
    from vlm_finetune.inference.predict import predict_one, predict_rows

    if not arguments.dataset:
        return predict_one(saved, arguments.image)
    return predict_rows(saved, arguments.dataset, Path(arguments.output).expanduser())

"""`predict`."""

import argparse

from vlm_finetune.cli.flags import add_run_flags, given_flags
from vlm_finetune.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import ANSWERING
from vlm_finetune.errors import UserError

SUMMARY = "Answer the rows of a dataset, a folder of images, or one question"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="DATASET", help="Hub id, file or folder")
    parser.add_argument("--output", metavar="FILE.jsonl", help="With --dataset: each row, with its prediction added")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="Print the answer about this image; repeatable"
    )
    add_run_flags(parser, ANSWERING)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dataset and arguments.image:
        raise UserError("--dataset and --image both give the input. Keep one.")
    if bool(arguments.dataset) != bool(arguments.output):
        raise UserError("--dataset and --output go together. The answer to --image or --prompt alone is printed.")
    if not (arguments.dataset or arguments.image or arguments.prompt):
        raise UserError("There is nothing to answer. Pass --dataset and --output, or --image, or --prompt.")
    flags = given_flags(arguments, ANSWERING)
    load_libraries(arguments.verbose)
    from vlm_finetune.inference.predictor import Predictor
    from vlm_finetune.terminal import counted, say

    predictor = Predictor(arguments.run, lazy=True, verbose=arguments.verbose, **flags)
    if arguments.dataset:
        total = predictor.predict_to_file(arguments.dataset, arguments.output)
        say(f"{counted(total, 'prediction')} in {arguments.output}")
    else:
        print(predictor(image=arguments.image))
    return 0

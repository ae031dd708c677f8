"""`predict`."""

import argparse

from vlm_finetune.commands.cli.flags import add_run_flags, given_flags
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import PREDICTING
from vlm_finetune.utils.errors import UserError

SUMMARY = "Answer the rows of a dataset, a folder of images, or one question"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="DATASET", help="Hub id, file or folder")
    parser.add_argument(
        "--output", metavar="FILE", help="With --dataset: each row and its prediction, as .jsonl, .csv or .parquet"
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="Print the answer about this image; repeatable"
    )
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE", help="Print the answer about this clip; repeatable"
    )
    add_run_flags(parser, PREDICTING)


def run(arguments: argparse.Namespace) -> int:
    if arguments.dataset and (arguments.image or arguments.video):
        raise UserError(f"--dataset and --{'image' if arguments.image else 'video'} both give the input. Keep one.")
    if bool(arguments.dataset) != bool(arguments.output):
        raise UserError("--dataset and --output go together. The answer to --image or --prompt alone is printed.")
    if not (arguments.dataset or arguments.image or arguments.video or arguments.prompt):
        raise UserError("There is nothing to answer. Pass --dataset and --output, or --image, --video or --prompt.")
    flags = given_flags(arguments, PREDICTING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.cli.allocator import suit_allocator_to_answering
    from vlm_finetune.commands.predict.predictor import Predictor
    from vlm_finetune.utils.terminal import counted, error_console, say

    suit_allocator_to_answering(flags)
    predictor = Predictor(arguments.run, lazy=True, verbose=arguments.verbose, **flags)
    if arguments.dataset:
        total = predictor.predict_to_file(arguments.dataset, arguments.output)
        say(f"{counted(total, 'prediction')} in {arguments.output}")
    else:
        print(answer := predictor(image=arguments.image, video=arguments.video))
        if arguments.confidence:
            error_console.print(f"Confidence: {answer.confidence:.4g}")
    return 0

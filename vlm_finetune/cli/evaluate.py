"""`evaluate`."""

import argparse

from vlm_finetune.cli.run_flags import add_run_flags, opened_run

SUMMARY = "Score the base and the tuned model by what they generate; by default on the run's validation rows"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        metavar="FILE.json",
        help="The scores, with an HTML page beside them; by default RUN/evaluation.json",
    )
    add_run_flags(parser, answers=True)


def run(arguments: argparse.Namespace) -> int:
    saved = opened_run(arguments)
    from vlm_finetune.evaluation.evaluate import evaluate

    return evaluate(saved, arguments.dataset, arguments.output)

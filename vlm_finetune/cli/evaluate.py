"""`evaluate`."""

import argparse

from vlm_finetune.cli.run_flags import add_generation_flags, add_run_flags, chosen_rows, opened_run

SUMMARY = "Score the base and the tuned model by what they generate; by default on the run's validation rows"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        metavar="FILE.json",
        help="The scores, with an HTML page beside them; by default RUN/evaluation.json",
    )
    add_generation_flags(parser, "a margin over the longest reference")
    add_run_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    saved = opened_run(arguments)
    from vlm_finetune.evaluation.evaluate import evaluate

    return evaluate(saved, chosen_rows(arguments), arguments.output)

"""`evaluate`."""

import argparse

from vlm_finetune.cli.flags import add_run_flags, given_flags
from vlm_finetune.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import ANSWERING

SUMMARY = "Score the base and the tuned model by what they generate; by default on the run's validation rows"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="DATASET", help="Hub id, file or folder")
    parser.add_argument(
        "--output",
        metavar="FILE.json",
        help="The scores, with an HTML page beside them; by default RUN/evaluation.json",
    )
    add_run_flags(parser, ANSWERING)


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, ANSWERING)
    load_libraries(arguments.verbose)
    from vlm_finetune.evaluation.evaluate import evaluate
    from vlm_finetune.evaluation.report import show_scores
    from vlm_finetune.terminal import say

    found = evaluate(arguments.run, arguments.dataset, output=arguments.output, verbose=arguments.verbose, **flags)
    show_scores(found.report)
    say(f"Scores and answers: {found.path}\nPage with examples: {found.path.with_suffix('.html')}")
    return 0

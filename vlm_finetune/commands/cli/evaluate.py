"""`evaluate`."""

import argparse

from vlm_finetune.commands.cli.flags import add_run_flags, given_flags
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import EVALUATING

SUMMARY = "Score the base and the tuned model by what they generate; by default on the run's validation rows"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_flags(parser, "RUN/evaluation.json")
    add_run_flags(parser, EVALUATING)


def add_scoring_flags(parser: argparse.ArgumentParser, default_output: str) -> None:
    parser.add_argument("--dataset", metavar="DATASET", help="Hub id, file or folder")
    parser.add_argument(
        "--output",
        metavar="FILE.json",
        help=f"The scores, with an HTML page beside them; by default {default_output}, "
        "or a name of its own if that file is about something else",
    )
    parser.add_argument(
        "--metric",
        action="append",
        metavar="FILE.py:FUNCTION",
        help="A score of your own, from function(answer, reference); repeatable",
    )


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, EVALUATING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.cli.allocator import suit_allocator_to_answering
    from vlm_finetune.commands.evaluate.evaluate import evaluate
    from vlm_finetune.metrics.display import show_confidence, show_labels, show_scores
    from vlm_finetune.utils.terminal import say

    suit_allocator_to_answering(flags)
    flags |= {"metric": arguments.metric, "output": arguments.output, "verbose": arguments.verbose}
    found = evaluate(arguments.run, arguments.dataset, **flags)
    for show in (show_scores, show_confidence, show_labels):
        show(found.report)
    say(f"Scores and answers: {found.path}\nPage with every row: {found.path.with_suffix('.html')}")
    return 0

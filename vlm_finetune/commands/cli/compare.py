"""`compare`."""

import argparse

from vlm_finetune.commands.cli.evaluate import add_scoring_flags
from vlm_finetune.commands.cli.flags import add_run_flags, given_flags
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import EVALUATING

SUMMARY = "Score several runs on the same rows, and say which differences are more than noise"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_flags(parser, "comparison.json")
    add_run_flags(parser, EVALUATING)
    parser.add_argument("others", metavar="RUN", nargs="+", help="Those that are measured against the first")


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, EVALUATING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.cli.allocator import suit_allocator_to_answering
    from vlm_finetune.commands.compare.compare import compare
    from vlm_finetune.commands.compare.display import show_comparison
    from vlm_finetune.utils.terminal import say

    suit_allocator_to_answering(flags)
    flags |= {name: getattr(arguments, name) for name in ("dataset", "metric", "output", "verbose")}
    found = compare(arguments.run, *arguments.others, **flags)
    show_comparison(found.comparison)
    say(f"Scores and changed rows: {found.path}\nPage with every row: {found.path.with_suffix('.html')}")
    return 0

"""`export`."""

import argparse
import signal
import sys

from vlm_finetune.commands.cli.flags import add_run_flags, given_flags
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import EXPORTING

SUMMARY = "Merge a run into weights that stock transformers loads, or into GGUF files for llama.cpp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR", help="A new or empty folder")
    add_run_flags(parser, EXPORTING)


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, EXPORTING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.export.export import export
    from vlm_finetune.utils.terminal import say

    # By default SIGTERM would leave the staged files behind, and llama.cpp's processes running.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        written = export(arguments.run, arguments.output, verbose=arguments.verbose, **flags)
    finally:
        signal.signal(signal.SIGTERM, usual)
    contents = "GGUF weights" if flags.get("format") == "gguf" else "weights, the processor"
    say(f"Wrote {written.precision} {contents} and a model card to {arguments.output}.", "bold")
    say("\n".join(written.notes))
    return 0

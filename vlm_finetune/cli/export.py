"""`export`."""

import argparse
from pathlib import Path

from vlm_finetune.cli.run_flags import add_run_flags, opened_run

SUMMARY = "Merge a run into weights that stock transformers loads and serves"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="DIR", help="A new or empty folder")
    add_run_flags(parser, answers=False)


def run(arguments: argparse.Namespace) -> int:
    saved = opened_run(arguments)
    from vlm_finetune.exporters.merged import export

    return export(saved, Path(arguments.output).expanduser())

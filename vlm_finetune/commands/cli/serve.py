"""`serve`."""

import argparse

from vlm_finetune.commands.cli.flags import add_run_flags, given_flags
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.config.run_flags import SERVING

SUMMARY = "Answer OpenAI's chat requests as predict would, with a page to try the base and the tuned model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, SERVING)


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, SERVING)
    load_libraries(arguments.verbose)
    from vlm_finetune.commands.serve.server import serve

    serve(arguments.run, verbose=arguments.verbose, **flags)
    return 0

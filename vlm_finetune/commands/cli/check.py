"""`check`."""

import argparse
from pathlib import Path

from vlm_finetune.commands.cli import train
from vlm_finetune.commands.cli.flags import add_train_flags, resolve_recipe
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.utils.errors import UserError

SUMMARY = "Inspect the data and the plan, with train's flags and without loading weights"
MOST_GPU_GB = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="Print the figures and every row as JSON")
    output.add_argument("--report", type=Path, metavar="F.html", help="Also write one self-contained page")
    output.add_argument("--rows", type=int, metavar="N", help="Rows to show: 3, in the report 20, with --json all")
    output.add_argument(
        "--gpu-memory", type=float, metavar="GB", help="Say whether the run fits a CUDA GPU, and which flags would help"
    )
    add_train_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from vlm_finetune.config.recipe import build_settings

    if arguments.print_recipe:
        return train.run(arguments)
    report = arguments.report and arguments.report.expanduser()
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report writes a web page, and {report} is not named as one. End its name in .html.")
    if arguments.rows is not None and arguments.rows < 0:
        raise UserError(f"--rows must be at least 0, not {arguments.rows}.")
    gpu_gb = arguments.gpu_memory
    if gpu_gb is not None and not 1 <= gpu_gb <= MOST_GPU_GB:
        raise UserError(f"--gpu-memory takes one GPU's gigabytes, from 1 to {MOST_GPU_GB}, such as 24, not {gpu_gb:g}.")
    settings = build_settings(resolve_recipe(arguments))
    if gpu_gb and settings.trainer.accelerator in ("cpu", "mps"):
        raise UserError(
            f"--gpu-memory plans for a CUDA GPU, not --accelerator {settings.trainer.accelerator}. Keep one."
        )
    if gpu_gb and settings.model.device_map:
        raise UserError("--gpu-memory cannot tell how model.device_map=auto would spread the layers. Keep one.")
    load_libraries(arguments.verbose, settings)
    from vlm_finetune.commands.check.check import check

    return check(settings, arguments.json, report, arguments.rows, gpu_gb)

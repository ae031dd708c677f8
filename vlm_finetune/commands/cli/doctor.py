"""Implements the command line of `doctor`."""

import argparse
import shlex
from pathlib import Path
from typing import Any, get_args

from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.commands.cli.parser import Command
from vlm_finetune.config import Settings
from vlm_finetune.config.model import Precision
from vlm_finetune.utils.errors import UserError


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="The model to try, as a Hub id or a folder; by default a small built-in model, with no download"
    )
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="Also write the findings as JSON")
    parser.add_argument("--precision", default="auto", choices=get_args(Precision))
    parser.add_argument("--accelerator", default="auto", choices=("auto", "gpu", "cpu", "mps"))
    parser.add_argument("--trust-remote-code", action="store_true", help="Run the Python code that --model ships")


def _doctor(arguments: argparse.Namespace) -> int:
    from vlm_finetune.commands.doctor.versions import installed_versions, unmet_requirements
    from vlm_finetune.utils.files import write_json
    from vlm_finetune.utils.ownership import claim_json
    from vlm_finetune.utils.terminal import say, show_facts

    output = arguments.output and claim_json(arguments.output.expanduser(), {"versions", "right"}, "doctor's report")
    settings = Settings()
    settings.model.precision, settings.trainer.accelerator = arguments.precision, arguments.accelerator
    settings.model.trust_remote_code = arguments.trust_remote_code
    report: dict[str, Any] = {"right": False, "versions": installed_versions(), "unmet": list(unmet_requirements())}
    versions = [f"{name} {version or 'missing'}" for name, version in report["versions"].items()]
    show_facts([("Versions", ", ".join(versions))])
    if report["unmet"]:
        show_facts([("Install", shlex.join(["pip", "install", *report["unmet"]]))])
    try:
        load_libraries(arguments.verbose)
        from vlm_finetune.commands.doctor.examination import examine

        examine(settings, arguments.model, report)
    except UserError:
        output = None
        raise
    finally:
        if output:
            write_json(output, {"format_version": 1, **report})
    say("A run on this machine would be right." if report["right"] else "A run here could be wrong: see above.", "bold")
    return 0 if report["right"] else 1


DOCTOR = Command("Try this machine, and say what a run would get on it", _add_flags, _doctor)

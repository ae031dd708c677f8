"""Implements the command lines of `train`, `tune` and `check`, which take the same flags."""

import argparse
import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.commands.cli.parser import Command, add_train_flags
from vlm_finetune.config import Settings
from vlm_finetune.utils.errors import UserError

if TYPE_CHECKING:
    from vlm_finetune.commands.train.run import Trained
    from vlm_finetune.config.recipe import Recipe
    from vlm_finetune.runs.folder import RunFolder

PROGRAM = "python -m vlm_finetune"
MAX_GPU_GB = 1000


def _recipe_of(arguments: argparse.Namespace) -> "Recipe":
    """Return the recipe that --recipe, the flags and --set describe together."""
    from vlm_finetune.config.recipe.resolving import resolve_recipe

    return resolve_recipe(arguments.recipe, _given_flags(arguments), arguments.set)


def _given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name.startswith("--") and value is not None}


def _train(arguments: argparse.Namespace) -> int:
    from vlm_finetune.config.recipe import build_settings, to_json

    recipe = _recipe_of(arguments)
    settings, document = build_settings(recipe, check_conflicts=arguments.print_recipe), to_json(recipe)
    if arguments.print_recipe:
        print(json.dumps(document, indent=2, ensure_ascii=False))
        return 0
    load_libraries(arguments.verbose, will_train=True)
    from torch import distributed

    from vlm_finetune.commands.cli.allocator import suit_allocator
    from vlm_finetune.commands.train.recorder import Stopped
    from vlm_finetune.commands.train.run import train
    from vlm_finetune.utils.ranks import AgreedFailure
    from vlm_finetune.utils.terminal import error_console

    suit_allocator(settings.trainer)
    try:
        trained = train(settings, document)
    except AgreedFailure as ending:
        if distributed.is_initialized() and distributed.get_rank():
            return 0  # if this rank failed, Lightning would kill rank 0 before it has printed the message
        if not isinstance(ending, Stopped):
            raise
        error_console.print(str(ending))
        if ending.run.checkpoint_steps():
            words = _resume_arguments(ending.run, settings, document, arguments.words)
            error_console.print(f"To continue:\n  {PROGRAM} {shlex.join(words)}")
        return ending.exit_status
    if trained.is_global_zero:
        _show_next_commands(trained, settings, document)
    return 0


def _show_next_commands(trained: "Trained", settings: Settings, document: dict[str, Any]) -> None:
    from vlm_finetune.utils.terminal import say

    say("\n".join(["Next:", *(f"  {PROGRAM} {command}" for command in _next_commands(trained, settings, document))]))


def _resume_arguments(run: "RunFolder", settings: Settings, document: dict[str, Any], given: list[str]) -> list[str]:
    """Return the arguments of a command that continues a stopped run.

    Args:
        run: The run's folder.
        settings: The run's settings.
        document: The run's recipe, as JSON.
        given: The arguments of the command that was stopped.
    """
    from vlm_finetune.config.recipe.components import saved_code_in
    from vlm_finetune.config.recipe.serialization import opens_as_json

    code = saved_code_in(document)
    if not opens_as_json(document) or not all(saved.file for saved in code.values()):
        return [*given, "--resume", "--output-dir", str(run.path)]  # only the Python recipe can give these objects
    words = ["--recipe", str(run.recipe), "--resume"]
    for reward in settings.objective.rewards or []:
        words += ["--reward", reward]
    for path, saved in code.items():
        words += saved.arguments(path)
    return words


def _next_commands(trained: "Trained", settings: Settings, document: dict[str, Any]) -> Iterator[str]:
    """Yield the commands that the user is likely to want after training, each without the program's name."""
    from vlm_finetune.data.sources import PARCELS
    from vlm_finetune.runs.folder import RunFolder
    from vlm_finetune.runs.provenance import Provenance

    run = shlex.join([str(trained.folder), *_code_arguments(document, "model.family")])
    run_with_rows = shlex.join([str(trained.folder), *_code_arguments(document, "model.family", "data.transform")])
    yield f"evaluate {run_with_rows}" + ("" if trained.has_validation else " --dataset unseen.jsonl")
    media = ""
    if trained.has_clips:
        media = " --video VIDEO"
    elif trained.reads_images:
        media = " --image IMAGE"
    sources = Provenance.read(RunFolder(trained.folder))
    prompt = settings.data.prompt or (sources and (sources.prompt or (sources.boxes and sources.boxes["prompt"])))
    yield f"predict {run}{media}" + ("" if media and prompt else " --prompt QUESTION")
    yield f"serve {run}"
    yield f"export {run_with_rows} --output {shlex.quote(str(trained.folder / 'merged'))}"
    if settings.data.dataset == PARCELS:
        yield "--dataset your-rows.jsonl --val-fraction 0.1"


def _code_arguments(document: dict[str, Any], *paths: str) -> list[str]:
    """Return the arguments that give the run's code at `paths` to a command that opens the run."""
    from vlm_finetune.config.recipe.components import saved_code_in

    code = {path: saved for path, saved in saved_code_in(document).items() if path in paths}
    if not all(saved.file for saved in code.values()):
        return ["--trust-remote-code"]  # the code is inside a Python recipe, where no flag can name it
    return [word for path, saved in code.items() for word in saved.arguments(path)]


def _add_tune_flags(parser: argparse.ArgumentParser) -> None:
    budget = parser.add_argument_group("budget")
    budget.add_argument("--minutes", type=float, metavar="N", help="The time for the whole search (default: 30)")
    budget.add_argument("--trials", type=int, metavar="N", help="The most trials to run; by default as many as fit")
    add_train_flags(parser)


def _tune(arguments: argparse.Namespace) -> int:
    from vlm_finetune.commands.tune.api import checked_budget
    from vlm_finetune.config.recipe import build_settings, to_json
    from vlm_finetune.config.recipe.resolving import named_paths

    minutes = checked_budget(arguments.minutes, arguments.trials)
    if arguments.print_recipe:
        return _train(arguments)
    recipe = _recipe_of(arguments)
    settings, named = build_settings(recipe), named_paths(_given_flags(arguments), arguments.set)
    load_libraries(arguments.verbose, will_train=True)
    from vlm_finetune.commands.cli.allocator import suit_allocator
    from vlm_finetune.commands.train.recorder import Stopped
    from vlm_finetune.commands.tune.search import search
    from vlm_finetune.utils.terminal import error_console

    suit_allocator(settings.trainer)
    try:
        trained = search(recipe, named, minutes, arguments.trials, arguments.verbose)
    except Stopped as stop:
        words = [*arguments.words, *([] if settings.output_dir else ["--output-dir", recipe.output_dir])]
        error_console.print(f"{stop}\nTo continue the search:\n  {PROGRAM} {shlex.join(words)}")
        return stop.exit_status
    _show_next_commands(trained, settings, to_json(recipe))
    return 0


def _add_check_flags(parser: argparse.ArgumentParser) -> None:
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="Print the statistics and every row as JSON")
    output.add_argument("--report", type=Path, metavar="F.html", help="Also write one self-contained page")
    output.add_argument(
        "--rows", type=int, metavar="N", help="How many rows to show; by default 3, in the report 20, with --json all"
    )
    output.add_argument(
        "--gpu-memory", type=float, metavar="GB", help="Say whether the run fits a CUDA GPU, and which flags would help"
    )
    add_train_flags(parser)


def _check(arguments: argparse.Namespace) -> int:
    from vlm_finetune.config.recipe import build_settings

    if arguments.print_recipe:
        return _train(arguments)
    report = arguments.report and arguments.report.expanduser()
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report writes a web page, and {report} is not named as one. End its name in .html.")
    if arguments.rows is not None and arguments.rows < 0:
        raise UserError(f"--rows must be at least 0, not {arguments.rows}.")
    gpu_gb = arguments.gpu_memory
    if gpu_gb is not None and not 1 <= gpu_gb <= MAX_GPU_GB:
        raise UserError(f"--gpu-memory takes one GPU's gigabytes, from 1 to {MAX_GPU_GB}, such as 24, not {gpu_gb:g}.")
    settings = build_settings(_recipe_of(arguments))
    if gpu_gb and settings.trainer.accelerator in ("cpu", "mps"):
        raise UserError(
            f"--gpu-memory plans for a CUDA GPU, not --accelerator {settings.trainer.accelerator}. Keep one."
        )
    if gpu_gb and settings.model.device_map:
        raise UserError("--gpu-memory cannot tell how model.device_map=auto would spread the layers. Keep one.")
    with redirect_stdout(sys.stderr):  # with --json, a program reads the standard output
        load_libraries(arguments.verbose, will_train=True)
    from vlm_finetune.commands.check.check import check
    from vlm_finetune.commands.train.failures import explained_code_errors

    with explained_code_errors(settings):
        return check(settings, arguments.json, report, arguments.rows, gpu_gb)


TRAIN = Command("Fine-tune a model; with neither --recipe nor --dataset, run the quickstart", add_train_flags, _train)
TUNE = Command("Search for the best settings within a time budget, with train's flags", _add_tune_flags, _tune)
CHECK = Command(
    "Inspect the data and the plan, with train's flags and without loading weights", _add_check_flags, _check
)

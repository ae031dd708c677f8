"""`train`."""

import argparse
import json
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vlm_finetune.commands.cli.flags import add_train_flags, resolve_recipe
from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.config import Settings

if TYPE_CHECKING:
    from vlm_finetune.commands.train.run import Trained
    from vlm_finetune.runs.folder import RunFolder

PROGRAM = "python -m vlm_finetune"
SUMMARY = "Fine-tune a model; with neither --recipe nor --dataset, the quickstart"

add_arguments = add_train_flags


def run(arguments: argparse.Namespace) -> int:
    from vlm_finetune.config.recipe import build_settings, to_json

    recipe = resolve_recipe(arguments)
    settings = build_settings(recipe, check_conflicts=arguments.print_recipe)
    if arguments.print_recipe:
        print(json.dumps(to_json(recipe), indent=2, ensure_ascii=False))
        return 0
    load_libraries(arguments.verbose, settings)
    from torch import distributed

    from vlm_finetune.commands.cli.allocator import suit_allocator
    from vlm_finetune.commands.train.recorder import Stopped
    from vlm_finetune.commands.train.run import train
    from vlm_finetune.utils.ranks import AgreedFailure
    from vlm_finetune.utils.terminal import error_console, say

    suit_allocator(settings.trainer)
    try:
        trained = train(settings, to_json(recipe))
    except AgreedFailure as ending:
        if distributed.is_initialized() and distributed.get_rank():
            return 0  # Lightning would answer this rank's failure by killing rank 0 unheard
        if not isinstance(ending, Stopped):
            raise
        error_console.print(str(ending))
        if ending.run.checkpoint_steps():
            error_console.print(_how_to_continue(ending.run, settings, to_json(recipe)))
        return ending.exit_status
    if trained.is_global_zero:
        say("\n".join(["Next:", *(f"  {PROGRAM} {command}" for command in _next_commands(trained, settings))]))
    return 0


def _how_to_continue(run: "RunFolder", settings: Settings, recipe: dict[str, Any]) -> str:
    from vlm_finetune.config.recipe.serialization import opens_as_json

    if not opens_as_json(recipe):
        return f"To continue, repeat the command with --resume --output-dir {shlex.quote(str(run.path))}"
    words = ["--recipe", str(run.recipe), "--resume"]
    words += [word for reward in settings.objective.rewards or [] for word in ("--reward", reward)]
    return f"To continue:\n  {PROGRAM} {shlex.join(words)}"


def _next_commands(trained: "Trained", settings: Settings) -> Iterator[str]:
    from vlm_finetune.data.sources import PARCELS
    from vlm_finetune.runs.folder import RunFolder
    from vlm_finetune.runs.provenance import Provenance

    run = shlex.quote(str(trained.folder))
    yield f"evaluate {run}" + ("" if trained.has_validation else " --dataset unseen.jsonl")
    image = " --video VIDEO" if trained.has_clips else " --image IMAGE" if trained.reads_images else ""
    sources = Provenance.read(RunFolder(trained.folder))
    prompt = settings.data.prompt or (sources and sources.boxes and sources.boxes["prompt"])
    yield f"predict {run}{image}" + ("" if image and prompt else " --prompt QUESTION")
    yield f"serve {run}"
    yield f"export {run} --output {shlex.quote(str(trained.folder / 'merged'))}"
    if settings.data.dataset == PARCELS:
        yield "--dataset your-rows.jsonl --val-fraction 0.1"

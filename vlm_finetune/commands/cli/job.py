"""Defines the entry point of each rank that `vlm_finetune.train` starts. See `commands.train.launch`."""

import os
import sys
from pathlib import Path

from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.user_code import pack, unpack


def main(job: Path, outcome_file: Path, verbose: bool) -> None:
    """Train the recipe in the file `job`. The first rank writes the result, or the error, to `outcome_file`."""
    load_libraries(verbose)
    from vlm_finetune.commands.cli.allocator import suit_allocator
    from vlm_finetune.commands.train.run import train
    from vlm_finetune.config.recipe import build_settings, to_json
    from vlm_finetune.utils.ranks import AgreedFailure

    recipe, callers_wandb_run, trial = unpack(job.read_bytes())
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    settings = build_settings(recipe)
    suit_allocator(settings.trainer)
    try:
        outcome: object = train(settings, to_json(recipe), callers_wandb_run, trial)
    except (UserError, RunError, KeyboardInterrupt) as error:
        if not (is_first or isinstance(error, AgreedFailure)):
            sys.exit(f"Error: {error}")
        outcome = error
    if is_first:
        outcome_file.write_bytes(pack(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "True")

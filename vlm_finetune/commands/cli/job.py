"""What each rank runs when `vlm_finetune.train` has to start processes. See `training.launching`."""

import os
import sys
from pathlib import Path

import dill

from vlm_finetune.commands.cli.libraries import load_libraries
from vlm_finetune.utils.errors import RunError, UserError


def main(job: Path, outcome_file: Path, verbose: bool) -> None:
    load_libraries(verbose)
    from vlm_finetune.commands.cli.allocator import suit_allocator
    from vlm_finetune.commands.train.run import train
    from vlm_finetune.config.recipe import build_settings, to_json
    from vlm_finetune.utils.ranks import AgreedFailure

    recipe, is_first = dill.loads(job.read_bytes()), os.environ.get("LOCAL_RANK", "0") == "0"
    settings = build_settings(recipe)
    suit_allocator(settings.trainer)
    try:
        outcome: object = train(settings, to_json(recipe))
    except (UserError, RunError, KeyboardInterrupt) as error:
        if not (is_first or isinstance(error, AgreedFailure)):
            sys.exit(f"Error: {error}")
        outcome = error
    if is_first:
        outcome_file.write_bytes(dill.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "True")

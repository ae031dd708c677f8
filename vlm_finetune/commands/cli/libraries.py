"""Imports the large libraries, and keeps their chatter off the terminal unless `--verbose` asks for it."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from vlm_finetune.config import Settings
from vlm_finetune.utils.isolation import import_libraries, quieten_libraries


def load_libraries(verbose: bool, training: Settings | None = None) -> None:
    """Call before a command's imports, since libraries warn while they load. `training` says what a run needs."""
    if not verbose:  # for the processes that this one spawns too
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("DATASETS_VERBOSITY", "error")
    is_first_rank = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if training and is_first_rank and "peft" not in sys.modules:
        print("Loading torch, transformers and Lightning ...", flush=True)  # which can take a quarter of a minute
    with nullcontext() if "peft" in sys.modules else _never_collected():
        if training:
            quantises = bool(training.model.quantisation_flag) or training.optimizer.kind.needs_bitsandbytes
            import_libraries(verbose, "vlm_finetune.commands.train.run", compiled=quantises)
        else:
            import_libraries(verbose)
    if not verbose:
        from huggingface_hub.utils import disable_progress_bars

        quieten_libraries()
        if not os.isatty(2):  # in a terminal, downloads are worth watching
            disable_progress_bars()


@contextmanager
def _never_collected() -> Iterator[None]:
    """What imports make lives to the end. Looking through it for garbage, as they load and at exit, takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

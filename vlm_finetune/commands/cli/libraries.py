"""Imports the large libraries, and keeps their logs and warnings off the terminal unless `--verbose` is given."""

import gc
import os
import sys

from vlm_finetune.utils.isolation import import_libraries, quieten_libraries


def is_first_rank() -> bool:
    """Return whether this is the process that prints, before torch is there to say so."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))


def load_libraries(verbose: bool, will_train: bool = False) -> None:
    """Import torch, transformers and Lightning. Call this before a command's imports, since they warn as they load.

    Args:
        verbose: Leave the libraries' logs and warnings on.
        will_train: Also import the modules of training, and tell the user about the wait.
    """
    if not verbose:  # these variables also reach the processes that this one starts
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("DATASETS_VERBOSITY", "error")
    is_first_import = "peft" not in sys.modules
    if will_train and is_first_rank() and is_first_import:
        print("Loading torch, transformers and Lightning ...", flush=True)  # which can take a quarter of a minute
    # The libraries make a million objects that last. Each garbage collection would walk through all of them.
    gc.disable()
    try:
        import_libraries(verbose, *(["vlm_finetune.commands.train.run"] if will_train else []))
        if is_first_import:
            gc.freeze()
    finally:
        gc.enable()
    if not verbose:
        from huggingface_hub.utils import disable_progress_bars

        quieten_libraries()
        if not os.isatty(2):  # in a terminal, downloads are worth watching
            disable_progress_bars()

"""Imports the large libraries, and keeps their chatter off the terminal unless `--verbose` asks for it."""

import argparse
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from vlm_finetune.bitsandbytes_import import import_bitsandbytes

_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "torch", "huggingface_hub", "bitsandbytes")


def load_libraries(arguments: argparse.Namespace) -> None:
    """Call before a command's imports, since libraries warn while they load."""
    with nullcontext() if "peft" in sys.modules else _never_collected():
        if not arguments.verbose:
            _load_quietly()
        import_bitsandbytes()
        import lightning  # noqa: F401
        import peft  # noqa: F401


@contextmanager
def _never_collected() -> Iterator[None]:
    """What imports make lives to the end. Looking through it for garbage, as they load and at exit, takes seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _load_quietly() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    warnings.simplefilter("ignore")

    import lightning  # noqa: F401  It sets its loggers' levels on import.
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it resets its level
    transformers.logging.disable_progress_bar()
    if os.isatty(2):
        enable_progress_bars()  # downloads are worth watching
    warnings.simplefilter("ignore")  # in front of the filters that the imports added

"""Keeps the libraries' chatter off the terminal, unless `--verbose` asks for it."""

import argparse
import logging
import os
import warnings

_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "torch", "huggingface_hub", "bitsandbytes")


def quiet_libraries(arguments: argparse.Namespace) -> None:
    """Call before a command's imports, since libraries warn while they load."""
    if arguments.verbose:
        return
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

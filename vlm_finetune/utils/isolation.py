"""Imports the libraries quietly, and keeps a call of the Python API from changing the process that made it."""

import csv
import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

from vlm_finetune.utils.errors import full_disk_explained, out_of_memory_explained
from vlm_finetune.utils.imports import import_bitsandbytes

_LOGGERS = (
    *("lightning", "lightning.pytorch", "lightning.fabric", "torch"),
    *("transformers", "datasets", "huggingface_hub", "bitsandbytes"),
)
_lock, _restore, _calls = threading.Lock(), ExitStack(), 0


@contextmanager
def isolated(verbose: bool = False) -> Iterator[None]:
    """Import the libraries and keep them quiet. After the block, restore all global state, such as random generators.

    Calls may nest, or overlap in threads. The first call to begin saves the state, and the last to end restores it.
    """
    global _calls
    try:
        with _lock:
            _calls += 1
            if _calls == 1:
                _restore.enter_context(python_state())
                import_libraries(verbose, "datasets")
                _restore.enter_context(_library_state())
                if not verbose:
                    quieten_libraries()
        with _signal_handlers(), full_disk_explained(), out_of_memory_explained():
            yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _restore.close()


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable inside the block, for a library that has no argument for the same purpose."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def import_libraries(verbose: bool, *more: str) -> None:
    """Import Lightning, PEFT and the modules named in `more`. Unless `verbose` is set, hide their warnings."""
    disabled = logging.root.manager.disable
    if not verbose:  # they warn while they load
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        warnings.simplefilter("ignore")
        logging.disable(max(disabled, logging.WARNING))
    try:
        import_bitsandbytes()
        for name in ("lightning", "peft", *more):
            import_module(name)
    finally:
        logging.disable(disabled)


def quieten_libraries() -> None:
    """Turn off the libraries' warnings, their logs below the level of errors, and transformers' progress bars."""
    import transformers

    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(_is_error)  # it resets its level
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    warnings.simplefilter("ignore")  # in front of the filters that the imports added


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


@contextmanager
def python_state() -> Iterator[None]:
    """Restore the global state of Python's standard library after the block, such as that of `random`."""
    environment, rng, field_limit = dict(os.environ), random.getstate(), csv.field_size_limit()
    level, handlers = logging.root.level, list(logging.root.handlers)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(rng)
        csv.field_size_limit(field_limit)
        logging.root.setLevel(level)
        logging.root.handlers[:] = handlers


@contextmanager
def _library_state() -> Iterator[None]:
    """Restore the global state of torch, NumPy, transformers and tqdm after the block."""
    import numpy as np
    import torch
    import transformers
    from torch import distributed
    from tqdm import tqdm

    with ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS):
            undo.callback(logger.setLevel, logger.level)
        undo.callback(logging.getLogger("DeepSpeed").removeFilter, _is_error)
        undo.callback(transformers.logging.set_tqdm_hook, transformers.logging.set_tqdm_hook(None))
        undo.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0  # or the first bar, even a hidden one, leaves a thread behind
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        undo.enter_context(torch.random.fork_rng(range(gpus)))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        # Lightning's Trainer sets these two.
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        strictly = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, strictly, warn_only=warn_only)
        if not distributed.is_initialized():
            undo.callback(_destroy_process_group)
        yield


def _destroy_process_group() -> None:
    """Leave the process group, if there is one. DeepSpeed must do that itself, or its next run reuses the old group."""
    from torch import distributed

    deepspeed = sys.modules.get("deepspeed.comm")
    if deepspeed and deepspeed.is_initialized():
        deepspeed.destroy_process_group()
    elif distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def _signal_handlers() -> Iterator[None]:
    """Restore the handlers of SIGINT and SIGTERM after the block."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not handler:
                signal.signal(number, handler or signal.SIG_DFL)

"""What a call of the Python API must leave as it found it."""

import csv
import gc
import logging
import os
import random
import signal
import threading
import warnings

import numpy as np
import torch


def global_state():
    loggers = ("", "lightning", "lightning.pytorch", "torch", "transformers", "datasets", "huggingface_hub")
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "threads": set(threading.enumerate()),
        "levels": {name: logging.getLogger(name).level for name in loggers},
        "logging": (logging.root.manager.disable, list(logging.root.handlers)),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109
        "random": (random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "flags": (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()),
        "group": torch.distributed.is_initialized(),
        "gc": (gc.isenabled(), gc.get_freeze_count()),
        "csv": csv.field_size_limit(),
    }

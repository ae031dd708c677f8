"""A recipe that makes something go wrong, for real, in the middle of a chosen step."""

import os
import resource
import signal
from pathlib import Path

import fiddle as fdl
import torch
from lightning import Callback

from vlm_finetune import default_recipe

RECIPE = ["--recipe", __file__]


def _fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # more than the metrics, less than a checkpoint


def _die_while_writing():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _fill_disk()


def _greedy_in_validation(*_):
    torch.empty(0 if torch.is_grad_enabled() else 2**60, dtype=torch.uint8)


FAULTS = {
    "kill": lambda module: os.kill(os.getpid(), signal.SIGKILL),
    "sigterm": lambda module: os.kill(os.getpid(), signal.SIGTERM),
    "ctrl-c": lambda module: os.killpg(0, signal.SIGINT),
    "full disk": lambda module: _fill_disk(),
    "kill during save": lambda module: _die_while_writing(),
    "out of memory": lambda module: torch.empty(2**60, dtype=torch.uint8),
    "out of memory in validation": lambda module: module.network.register_forward_hook(_greedy_in_validation),
    "nan": lambda module: module.network.register_forward_hook(lambda _, __, loss: loss * torch.nan),
}


class Fault(Callback):
    def __init__(self, kind, step, rank):
        self.kind, self.step, self.rank = kind, step, rank

    def on_train_start(self, trainer, module):
        if folder := os.environ.get("FAULT_PIDS"):
            (Path(folder) / f"{os.getpid()}.pid").touch()

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank) and self.kind:
            fault, self.kind = FAULTS[self.kind], None
            fault(module)


def fault(kind, step, rank=0):
    """Variables for the process that runs `RECIPE`."""
    return {"FAULT": f"{kind},{step},{rank}"}


def recipe():
    kind, step, rank = os.environ["FAULT"].split(",")
    config = default_recipe()
    config.trainer.callbacks = [fdl.Config(Fault, kind, int(step), int(rank))]
    return config

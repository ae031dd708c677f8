"""Trains on several devices for a Python caller. Lightning would run the caller's script again for each of them."""

import os
import subprocess
import sys
from datetime import timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import dill
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import distributed

from vlm_finetune.commands.train.lost_ranks import LAUNCHER_VARIABLE
from vlm_finetune.commands.train.recorder import on_stop_signals
from vlm_finetune.commands.train.run import Trained, train
from vlm_finetune.commands.train.trainer import srun_tasks
from vlm_finetune.config import Settings
from vlm_finetune.config.recipe import Recipe, to_json
from vlm_finetune.models.devices import device_type
from vlm_finetune.utils.errors import RunError

_calls = count()


def launch(settings: Settings, recipe: Recipe, verbose: bool) -> Trained:
    is_a_rank = "LOCAL_RANK" in os.environ or srun_tasks() > 1  # under torchrun or srun
    if settings.trainer.strategy_name and not is_a_rank:
        return _train_in_processes(recipe, verbose)
    if settings.trainer.strategy_name and TorchElasticEnvironment.detect() and not distributed.is_initialized():
        # torchrun's store outlives a group, and the next one would find the old one's addresses under its own keys.
        timeout = timedelta(minutes=settings.trainer.timeout_minutes)
        store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
        backend = distributed.get_default_backend_for_device(device_type(settings.trainer.accelerator))
        own = distributed.PrefixStore(f"vlm_finetune/{next(_calls)}", store)
        distributed.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=timeout)
    return train(settings, to_json(recipe))


def _train_in_processes(recipe: Recipe, verbose: bool) -> Trained:
    """The ranks run `cli.job`. What they print is printed here, where a notebook can see it."""
    variables = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}  # Jupyter sets it
    variables |= {LAUNCHER_VARIABLE: str(os.getpid()), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with TemporaryDirectory() as folder:
        job, outcome_file = Path(folder, "job"), Path(folder, "outcome")
        job.write_bytes(dill.dumps(recipe, recurse=True))  # unlike pickle, with a notebook's own classes
        with subprocess.Popen(
            [sys.executable, "-m", "vlm_finetune.commands.cli.job", job, outcome_file, str(verbose)],
            env=variables | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # or it would hear each Ctrl-C twice
        ) as process:
            on_stop_signals(lambda number, _: process.send_signal(number))
            for line in process.stdout or ():
                print(line, end="", flush=True)
        if not outcome_file.exists():
            raise RunError(f"The training processes ended with status {process.returncode}. See their output above.")
        outcome: Trained | BaseException = dill.loads(outcome_file.read_bytes())
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome

"""Starts the processes of a run on several devices, for a Python caller.

Left to itself, Lightning would run the caller's whole script again for each device.
"""

import os
import subprocess
import sys
from datetime import timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import distributed

from vlm_finetune.commands.train.lost_ranks import LAUNCHER_VARIABLE
from vlm_finetune.commands.train.recorder import on_stop_signals
from vlm_finetune.commands.train.run import Trained, TrialOptions, train
from vlm_finetune.commands.train.trainer import srun_tasks
from vlm_finetune.config import Settings
from vlm_finetune.config.recipe import Recipe, to_json
from vlm_finetune.models.devices import device_type
from vlm_finetune.utils.errors import Halted, RunError
from vlm_finetune.utils.user_code import pack, unpack

_calls = count()


def is_a_rank() -> bool:
    """Return whether a launcher, such as torchrun or srun, has started this process as one of a run's ranks."""
    return "LOCAL_RANK" in os.environ or srun_tasks() > 1


def launch(
    settings: Settings, recipe: Recipe, verbose: bool, callers_wandb_run: Any = None, trial: TrialOptions | None = None
) -> Trained:
    """Train in this process, or in new ones if the run needs several and no launcher has started them."""
    if settings.trainer.strategy_name and not is_a_rank():
        return _train_in_processes(recipe, verbose, callers_wandb_run, trial and trial._replace(shared_base=None))
    if settings.trainer.strategy_name and TorchElasticEnvironment.detect() and not distributed.is_initialized():
        # torchrun's store outlives a group, and the next one would find the old one's addresses under its own keys.
        timeout = timedelta(minutes=settings.trainer.timeout_minutes)
        store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
        backend = distributed.get_default_backend_for_device(device_type(settings.trainer.accelerator))
        fresh_store = distributed.PrefixStore(f"vlm_finetune/{next(_calls)}", store)
        distributed.init_process_group(backend, store=fresh_store, rank=rank, world_size=size, timeout=timeout)
    return train(settings, to_json(recipe), callers_wandb_run, trial)


def _train_in_processes(recipe: Recipe, verbose: bool, callers_wandb_run: Any, trial: TrialOptions | None) -> Trained:
    """Run `commands.cli.job` in a new process, and print its output here, where a notebook can show it."""
    variables = {name: value for name, value in os.environ.items() if name != "FORCE_COLOR"}  # Jupyter sets it
    variables |= {LAUNCHER_VARIABLE: str(os.getpid()), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    signals: list[int] = []
    with TemporaryDirectory() as folder:
        job, outcome_file = Path(folder, "job"), Path(folder, "outcome")
        job.write_bytes(pack((recipe, callers_wandb_run, trial)))
        with subprocess.Popen(
            [sys.executable, "-m", "vlm_finetune.commands.cli.job", job, outcome_file, str(verbose)],
            env=variables | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # or the process would get each Ctrl-C twice
        ) as process:

            def pass_on(number: int, _: object) -> None:
                signals.append(number)
                process.send_signal(number)

            on_stop_signals(pass_on)
            for line in process.stdout or ():
                print(line, end="", flush=True)
        if not outcome_file.exists():
            error = Halted if signals else RunError
            raise error(f"The training processes ended with status {process.returncode}. See their output above.")
        outcome: Trained | BaseException = unpack(outcome_file.read_bytes())
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome

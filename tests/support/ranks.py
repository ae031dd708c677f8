"""Real processes, started as torchrun or Slurm would start them, from a server that has done the imports."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.runs import environment, run_here

GRACE_SECONDS = 60  # for the others, once one rank has left
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Outcome:
    statuses: list[int]
    output: str


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun_variables(rank, count):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    return {"TORCHELASTIC_RUN_ID": "test", **ranks} if count > 1 else {}


def slurm_variables(rank, count):
    ranks = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NODEID": 0}
    counts = dict.fromkeys(["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"], count)
    return {"SLURM_JOB_NAME": "test", **counts, **ranks}


def run_ranks(count, *words, launcher=torchrun_variables, timeout=300, **variables):
    """Run one command on `count` processes, with `--devices` set to match unless `words` say otherwise."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with tempfile.NamedTemporaryFile("r") as log:
        ranks = [
            _CONTEXT.Process(
                target=_run_rank,
                args=(
                    ["--devices", count, *words],
                    environment(**variables) | meeting | launcher(rank, count),
                    log.name,
                    Path.cwd(),
                ),
            )
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        multiprocessing.connection.wait([process.sentinel for process in ranks], timeout)
        for process in ranks:
            process.join(GRACE_SECONDS)
            process.kill()
            process.join()
        return Outcome([process.exitcode for process in ranks], log.read())


def train_on_ranks(count, *words, **options):
    outcome = run_ranks(count, *words, **options)
    assert outcome.statuses == [0] * count, outcome.output
    return outcome.output


def _run_rank(words, variables, log, folder):
    import torch

    torch.set_num_threads(1)
    os.setsid()  # so that a test can signal this process and its loaders, as a terminal does
    os.chdir(folder)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(run_here(*words))

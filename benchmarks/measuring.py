"""Runs either side in a fresh process, and measures it."""

import compileall
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from pathlib import Path
from statistics import mean, median
from tempfile import mkdtemp

import torch

import vlm_finetune
from benchmarks.job import RATE, Job
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.files import write_json

SAME_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**11)}
"""Our command tells glibc to keep freed memory, which is faster on a CPU. These variables do that for both sides."""
RATE_SECONDS = 1.5


@dataclass(frozen=True)
class Measured:
    train_seconds: float
    first_epoch_seconds: float
    process_seconds: float
    memory_gb: float
    loss: float
    """The mean over the last epoch's steps."""
    trainable_parameters: int
    rate: float
    """The machine's operations a second in a large matrix product, just before and after the run."""
    operations: float | None = None


class Record:
    """Every run so far, which is written to `path` as each one ends."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._runs: list[dict] = []

    def add(self, name: str, job: Job, is_main_job: bool, run: Measured) -> Measured:
        self._runs.append({"name": name, "is_main_job": is_main_job, "dtype": str(job.dtype), **asdict(run)})
        if is_main_job:
            device = torch.cuda.get_device_name() if job.device == "cuda" else job.device
            self._about = {"device": device, "rows": len(job.rows), "epochs": job.options.epochs}
        if self._path:
            write_json(self._path, self._about | {"runs": self._runs})
        return run


def run_trl(job: Job, workers: int, liger: bool, defaults: bool = False) -> Measured:
    """With `defaults`, TRL checkpoints activations and does not group rows by length."""
    folder = Path(mkdtemp(dir=job.folder))
    (folder / "job.json").write_text(
        json.dumps(job.for_trl | {"workers": workers, "liger": liger, "defaults": defaults})
    )
    figures = measure(
        job, [str(Path(__file__).with_name("trl_side.py")), str(folder / "job.json"), str(folder / "run")], folder
    )
    figures["process_seconds"] -= figures["warm_up_seconds"]
    return Measured(**{name: figures[name] for name in Measured.__annotations__ if name != "operations"})


def run_ours(job: Job, *flags: str) -> Measured:
    """From an empty cache, unless `flags` name another."""
    compileall.compile_dir(Path(vlm_finetune.__file__).parent, quiet=2)  # as pip did for TRL, and does for users
    folder = Path(mkdtemp(dir=job.folder))
    places = [f"--output-dir={folder / 'run'}", f"--cache-dir={folder / 'cache'}"]
    figures = measure(
        job, ["-m", "vlm_finetune", *job.options.flags(), f"--lr={RATE}", "--disable-ckpt", *places, *flags], folder
    )
    steps = RunFolder(folder / "run").read_metrics()
    later = sum(step["step_seconds"] for step in steps if step["epoch"] > 1)
    figures["first_epoch_seconds"] = figures["train_seconds"] - later
    figures["operations"] = job.operations(steps) if job.options.objective == "sft" else None
    figures["loss"] = mean(step["loss"] for step in steps if step["epoch"] > job.options.epochs - 1)
    for name, reason in (figures["fast_path_off"] | figures["shortcuts_off"]).items():
        if "is false" not in reason and not job.options.train_vision:
            print(f"{name} was off: {reason}", file=sys.stderr)
    return Measured(**{name: figures[name] for name in Measured.__annotations__})


def measure(job: Job, words: list[str], folder: Path) -> dict:
    """The `summary.json` that the process writes under `folder / "run"`, with what is measured from outside."""
    rate = matrix_product_rate(job.device, job.dtype)
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}  # or TRL takes all
    with (folder / "log").open("w") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *words], stdout=log, stderr=subprocess.STDOUT, env=os.environ | one_gpu | SAME_ALLOCATOR
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{(folder / 'log').read_text()[-4000:]}")
    figures = json.loads((folder / "run" / "summary.json").read_text())
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return figures | {
        "process_seconds": seconds,
        "memory_gb": figures["peak_memory_gb"] if job.device == "cuda" else resident,
        "rate": mean([rate, matrix_product_rate(job.device, job.dtype)]),
    }


def show(title: str, job: Job, columns: tuple[str, ...], lines: Iterator[list[str]]) -> None:
    print(f"\n{title}, {job.dtype} on {job.device}\n")
    for line in chain([list(columns), ["---"] * len(columns)], lines):
        print("| " + " | ".join(line) + " |", flush=True)


def matrix_product_rate(device: str, dtype: torch.dtype) -> float:
    size = 1024 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    ends = [time.perf_counter()]
    while ends[-1] - ends[0] < RATE_SECONDS:
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()  # which waits for a GPU
        ends.append(time.perf_counter())
    return 2 * size**3 / median(end - start for start, end in pairwise(ends))

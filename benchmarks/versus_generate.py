"""Answers the same rows with a run's base and tuned model, by `evaluate` and by batched stock `generate`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp

import torch

from benchmarks.job import Job
from benchmarks.measuring import measure
from vlm_finetune import UserError
from vlm_finetune.engine.generation.generator import greedy_options
from vlm_finetune.runs.saved_run import SavedRun

COLUMNS = (
    "Run",
    "Answering s",
    "In the tower s",
    "Process s",
    "Peak GB",
    "Speed-up",
    "Process speed-up",
    "Same answers",
)


def table(job: Job, run: SavedRun) -> Iterator[list[str]]:
    """Time both sides on the job's rows, and yield a table line for each.

    They answer `gbs` rows at a time, from an empty cache. In fp32, answers that differ end the benchmark.
    """
    if run.is_full or not all(row.images for row in job.rows):
        raise UserError("The stock side needs a run with an adapter, and rows that each have an image.")
    options, folder = job.options, Path(mkdtemp(dir=job.folder))
    flags = {
        "dataset": options.dataset,
        "split": options.split,
        "batch-size": options.gbs,
        "cache-dir": folder / "cache",
    }
    flags |= {"precision": options.precision, "accelerator": options.accelerator}
    words = [str(folder / "run"), str(run.folder.path), *(f"--{name}={value}" for name, value in flags.items())]
    ours = measure(job, [str(Path(__file__).with_name("evaluate_side.py")), *words], folder)

    folder, limit = Path(mkdtemp(dir=job.folder)), {"max_new_tokens": ours["limit"]}
    asked = job.for_trl | {"adapter": str(run.result), "options": greedy_options(job.encoder, False) | limit}
    (folder / "job.json").write_text(json.dumps(asked))
    words = [str(folder / "job.json"), str(folder / "run")]
    stock = measure(job, [str(Path(__file__).with_name("generate_side.py")), *words], folder)

    pairs = [pair for name in ("base", "tuned") for pair in zip(ours[name], stock[name], strict=True)]
    different = [pair for pair in pairs if pair[0] != pair[1]]
    faster = [f"{stock[name] / ours[name]:.2f}x" for name in ("seconds", "process_seconds")]
    yield [*_line("Stock `generate`", stock), "", "", ""]
    yield [*_line("`evaluate`", ours), *faster, f"{len(pairs) - len(different)} of {len(pairs)}"]
    if different and job.dtype == torch.float32:
        sys.exit(f"Our answers and the stock ones differ: {different[:5]}")


def _line(name: str, run: dict) -> list[str]:
    tower = f"{run['tower_seconds']:.1f}" if "tower_seconds" in run else ""
    return [name, f"{run['seconds']:.1f}", tower, f"{run['process_seconds']:.1f}", f"{run['memory_gb']:.2f}"]

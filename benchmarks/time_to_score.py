"""Measures how long we take, from an empty cache, to reach the score that TRL has after three epochs.

TRL first trains with the LoRA settings of its manual. We then train with our defaults for more and more steps, each
time from the start, until a run is at least as good. Last, TRL repeats that run, to show what the defaults are worth.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.job import Job, Options
from benchmarks.measuring import measure, show
from benchmarks.quality import timed_training
from vlm_finetune import Settings, UserError, evaluate
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.metrics.leading import leading_score

TRL_EPOCHS, TRL_BATCH = 3, 8
TRL_SETTINGS = {"lr": 2e-4, "rank": 16, "alpha": 32, "dropout": 0.05}
"""The rate that TRL's manual gives for LoRA, and the defaults of its `ModelConfig`."""
COLUMNS = ("Run", "Score", "Seconds", "Share of TRL's time")


def run_trl(job: Job, name: str, settings: dict[str, Any]) -> tuple[Path, float]:
    """Train with TRL in a new process, and return the folder of its adapter and its seconds."""
    folder = job.folder / name
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(job.for_trl | {"workers": 0, "liger": False} | settings))
    script = Path(__file__).with_name("trl_side.py")
    measured = measure(job, [str(script), str(folder / "job.json"), str(folder / "run")], folder)
    (folder / "run/summary.json").unlink()  # the folder is then a plain PEFT adapter, which `evaluate` opens
    return folder / "run", measured["process_seconds"] - measured["warm_up_seconds"]


def table(job: Job, test_rows: str, step_counts: list[int]) -> Iterator[list[str]]:
    """Run both sides, and yield each line of the table as soon as it is measured."""
    options, leading = job.options, leading_score(job.rows)
    shared = {"cache_dir": job.folder / "scoring", "prompt": options.prompt, "precision": options.precision}

    def score_of(run: Path) -> float:
        return float(evaluate(run, test_rows, accelerator=options.accelerator, **shared).scores[leading.name]["tuned"])

    def line(title: str, score: float, seconds: float) -> list[str]:
        return [title, f"{score:.1%}", f"{seconds:.0f}", f"{seconds / trl_seconds:.2f}"]

    adapter, trl_seconds = run_trl(job, "documented", TRL_SETTINGS)
    target = score_of(adapter)
    yield line(f"TRL, {TRL_EPOCHS} epochs", target, trl_seconds)
    flags = [flag for flag in options.flags() if not flag.startswith(("--gbs", "--epochs"))]
    for steps in step_counts:
        run = job.folder / f"ours-{steps}"
        seconds = timed_training([*flags, f"--max-steps={steps}", f"--output-dir={run}", f"--cache-dir={run}-cache"])
        score = score_of(run)
        yield line(f"Ours, {steps} steps", score, seconds)
        if score >= target if leading.mode == "max" else score <= target:
            break
    ours = saved_settings(run / "recipe.json")
    same = {"steps": steps, "batch": ours.data.gbs, "lr": ours.learning_rate, "warmup": ours.schedule.warmup_fraction}
    adapter, seconds = run_trl(job, "like-ours", same)
    yield line(f"TRL with our settings, {steps} steps", score_of(adapter), seconds)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, help="A folder with train.jsonl and test.jsonl")
    parser.add_argument("--steps", type=int, nargs="+", default=[30, 60, 120, 240], help="The lengths that we try")
    parser.add_argument("--model", default=Settings().model.name)
    parser.add_argument("--prompt")
    parser.add_argument("--max-image-tokens", type=int, default=64)
    arguments = parser.parse_args(words)
    options = Options(
        model=arguments.model,
        dataset=str(arguments.task / "train.jsonl"),
        split="train",
        prompt=arguments.prompt,
        max_image_tokens=arguments.max_image_tokens,
        gbs=TRL_BATCH,
        epochs=TRL_EPOCHS,
        precision="auto",
        accelerator="auto",
    )
    with TemporaryDirectory() as folder:
        job = Job(options, Path(folder, "job"))
        show(f"{len(job.rows):,} rows", job, COLUMNS, table(job, str(arguments.task / "test.jsonl"), arguments.steps))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")

"""Trains on each task of the suite, and prints its score, its seconds and the scores of trivial rivals.

FOLDER has one folder for each task, with train.jsonl and test.jsonl. Any flag that is not listed here goes to `train`.
docs/benchmarks.md says where the tasks come from.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import logistic_regression
from vlm_finetune import UserError, evaluate
from vlm_finetune.commands.evaluate.rows import rows_to_score, training_rows
from vlm_finetune.runs.saved_run import SavedRun

VALIDATION_FRACTION = 0.25
COLUMNS = ("Task", "Score", "Base", "Constant", "Logistic regression", "Swapped images", "Tuned", "Seconds", "Findings")


@dataclass(frozen=True)
class Task:
    """Describes a task: the score that judges it, and the instruction for rows that have no question."""

    score: str
    has_classes: bool = False
    prompt: str | None = None


TASKS = {
    "eurosat_landuse": Task("exact_match", has_classes=True),
    "elpv_defects": Task("exact_match", has_classes=True),
    "coffee_leaves": Task("exact_match", has_classes=True),
    "fraktur_lines": Task("cer"),
    "sroie": Task("json_fields", prompt="Read this receipt into JSON with the keys company, date, address and total."),
    "vqa_rad": Task("exact_match"),
}


def timed_training(flags: list[str]) -> float:
    """Run `train` in a new process, and return its seconds, with imports, loading and saving."""
    started = time.perf_counter()
    finished = subprocess.run(
        [sys.executable, "-m", "vlm_finetune", *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if finished.returncode:
        sys.exit(f"Training failed:\n{finished.stdout[-4000:]}")
    return time.perf_counter() - started


def table_line(folder: Path, output: Path, cache: Path, flags: list[str], on_validation: bool) -> list[str]:
    """Train on the task in `folder`, evaluate the run in `output`, and return the cells of `COLUMNS`."""
    task = TASKS[folder.name]
    task_flags = [f"--dataset={folder / 'train.jsonl'}", f"--output-dir={output}", f"--cache-dir={cache}"]
    task_flags += [f"--prompt={task.prompt}"] if task.prompt else []
    task_flags += [f"--val-fraction={VALIDATION_FRACTION}"] if on_validation else []
    seconds = timed_training([*task_flags, *flags])

    dataset, rival = None if on_validation else str(folder / "test.jsonl"), None
    if task.has_classes:
        run = SavedRun.open(output, {})
        rival = logistic_regression.accuracy(run, training_rows(run).rows(), rows_to_score(run, dataset)[0].rows())
    evaluation = evaluate(output, dataset)
    score = evaluation.scores[task.score]
    values = [score["base"], score["constant"], rival, score["swapped_images"], score["tuned"]]
    shares = ["" if value is None else f"{value:.1%}" for value in values]
    findings = ", ".join(finding["name"] for finding in evaluation.findings)
    return [folder.name, task.score, *shares, f"{seconds:.0f}", findings]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="By default, all that FOLDER has")
    parser.add_argument(
        "--validation", action="store_true", help="Score a quarter of train.jsonl; use this to choose settings"
    )
    parser.add_argument("--max-image-tokens", type=int, default=64)
    parser.add_argument("--output-dir", type=Path, help="Keep the runs and their evaluations in this folder")
    parser.add_argument("--cache-dir", type=Path, help="Share stored features between calls; by default it is empty")
    arguments, flags = parser.parse_known_args(words)
    names = arguments.tasks or [name for name in TASKS if (arguments.folder / name).is_dir()]
    if not names:
        raise UserError(f"{arguments.folder} has none of these folders: {', '.join(TASKS)}.")
    flags.append(f"--max-image-tokens={arguments.max_image_tokens}")
    lines = [list(COLUMNS), ["---"] * len(COLUMNS)]
    with TemporaryDirectory() as scratch:
        outputs, cache = arguments.output_dir or Path(scratch), arguments.cache_dir or Path(scratch, "cache")
        for name in names:
            lines.append(table_line(arguments.folder / name, outputs / name, cache, flags, arguments.validation))
    print("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")

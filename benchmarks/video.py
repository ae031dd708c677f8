"""Trains on made-up clips with four questions each, on the fast path and with --plain, and compares time and losses."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlm_finetune.data.demo.video import draw_clip
from vlm_finetune.runs.folder import RunFolder

LOSS_TOLERANCE = 1e-4
"""The largest relative difference between the fp32 losses. Losses in 16 bits are not judged, because of rounding."""


@dataclass(frozen=True)
class Side:
    """Stores the results of one of the two runs."""

    summary: dict[str, Any]
    steps: list[dict[str, Any]]
    process_seconds: float

    def line(self, name: str) -> str:
        """Return the run's line of the Markdown table."""
        encoded = sum(step["images_encoded"] for step in self.steps) if self.summary["fast_path"] else "each time"
        tokens = sum(step["computed_tokens"] for step in self.steps)
        cells = [f"{self.summary['train_seconds']:.1f}", f"{self.process_seconds:.1f}", f"{tokens:,}", encoded]
        return f"| {name} | {' | '.join(map(str, cells))} | {self.steps[-1]['loss']:.5f} |"


def train(folder: Path, flags: list[str]) -> Side:
    """Train in a fresh process, from an empty cache, and return the results."""
    outputs = [f"--output-dir={folder / 'run'}", f"--cache-dir={folder / 'cache'}", "--disable-ckpt"]
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "vlm_finetune", *flags, *outputs], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Training failed:\n{done.stderr[-4000:]}")
    seconds, run = time.perf_counter() - started, RunFolder(folder / "run")
    return Side(json.loads(run.summary.read_text()), run.read_metrics(), seconds)


def main(words: list[str] | None = None) -> int:
    """Run both sides and print the table. Return 1 if their fp32 losses differ by more than `LOSS_TOLERANCE`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=2)
    passed_on = {
        "--model": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "--video-frames": 5,
        "--epochs": 3,
        "--gbs": 4,
        "--precision": "fp32",
        "--accelerator": "auto",
    }
    for flag, default in passed_on.items():
        parser.add_argument(flag, default=default, dest=flag, metavar="VALUE", help=f"As in training ({default})")
    options = vars(parser.parse_args(words))

    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = [row for number in range(options["clips"]) for row in draw_clip(folder, number)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = [f"--dataset={folder / 'rows.jsonl'}", *(f"{flag}={options[flag]}" for flag in passed_on)]
        fast, plain = train(folder / "fast", flags), train(folder / "plain", [*flags, "--plain"])

    print("| Run | Training s | Process s | Tokens computed | Clips encoded | Last loss |\n" + "| --- " * 6 + "|")
    print(plain.line("`--plain`"), fast.line("Fast path"), sep="\n")
    gap = max(abs(ours["loss"] / stock["loss"] - 1) for ours, stock in zip(fast.steps, plain.steps, strict=True))
    training = plain.summary["train_seconds"] / fast.summary["train_seconds"]
    print(f"\nSpeed-up: {training:.1f}x in training, {plain.process_seconds / fast.process_seconds:.1f}x as a process.")
    print(f"Over {len(fast.steps)} steps, the losses differ by a relative {gap:.1e} at most.")
    for part, reason in fast.summary["fast_path_off"].items():
        print(f"{part} was off: {reason}")
    return int(options["--precision"] == "fp32" and not gap <= LOSS_TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

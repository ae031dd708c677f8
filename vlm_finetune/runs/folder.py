"""Defines the layout of a run folder, and the lock that keeps a second run out of it."""

import json
import math
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import PARTIAL_SUFFIX, write_atomically
from vlm_finetune.utils.ownership import ContentTest, acquire_lock, json_with, may_replace, unused_name

FORMAT_VERSION = 1
SOURCES, SKIPPED_ROWS, TUNE_RECORD = "sources.json", "skipped_rows.jsonl", "tune.json"
_LOCK = ".lock"
_WRITTEN_FIRST: dict[str, ContentTest] = {
    "recipe.json": json_with("format_version", "model", "data"),
    SOURCES: json_with("base_weights", "trained_on"),
    "split.json": json_with("drawn_rows", "trained_images"),
    SKIPPED_ROWS: lambda content: json_with("location", "problem")(content.partition(b"\n")[0]),
}
"""The files that a run may leave behind if it fails before its first step, each with the test of its content."""


@dataclass(frozen=True)
class RunFolder:
    """Contains the paths inside a run folder, with the operations that keep the folder consistent."""

    path: Path

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def model(self) -> Path:
        """Return the folder of the whole model, which is the result of a run without an adapter."""
        return self.path / "model"

    @property
    def result(self) -> Path:
        """Return the folder of the run's result: the whole model if there is one, and otherwise the adapter."""
        return self.model if self.model.exists() else self.adapter

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.json"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08}"

    def checkpoint_steps(self) -> list[int]:
        """Return the steps that have a checkpoint, from the oldest to the newest."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in (self.path / "checkpoints").glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`. A last line that was cut short by a kill is left out."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def append_metrics(self, metrics: dict[str, float]) -> None:
        """Add one line to `metrics.jsonl`. A value that is not finite is written as null."""
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def rewind(self, step: int) -> None:
        """Drop the metrics and set aside the checkpoints from after `step`. The resumed run computes them again."""
        kept = (json.dumps(line) + "\n" for line in self.read_metrics() if line["step"] <= step)
        write_atomically(self.metrics, "".join(kept).encode())
        for later in self.checkpoint_steps():
            if later > step:
                self.checkpoint(later).rename(unused_name(self.checkpoint(later).with_suffix(".damaged")))

    def partial_checkpoints(self) -> list[Path]:
        """Return the folders of checkpoints that a kill left half written or half removed."""
        return list((self.path / "checkpoints").glob(f".step-*{PARTIAL_SUFFIX}"))

    def check_free(self, resume: bool) -> None:
        """Raise a `UserError` if the folder contains anything that this run must not overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output-dir {self.path} is a file. Choose a new folder.")
        taken = [name for name, is_ours in _WRITTEN_FIRST.items() if not may_replace(self.path / name, is_ours)]
        if self.recipe.exists() and self.recipe.name not in taken and not resume:
            raise UserError(f"{self.path} contains another run. Pass --resume to continue it, or a new --output-dir.")
        if not self.recipe.exists():
            written_later = [self.adapter, self.summary, self.metrics, self.model, self.path / "checkpoints"]
            taken += [path.name for path in written_later if path.exists()]
        if taken:
            raise UserError(
                f"{self.path} already contains {taken[0]}, which this run did not write and would replace. "
                "Choose a new --output-dir."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder during the block. The system releases the lock if the process dies."""
        busy = f"Another run is writing to {self.path}. Stop it, or choose a new --output-dir."
        lock = acquire_lock(self.path / _LOCK, self.path, "--output-dir", busy)
        try:
            yield
        finally:
            lock.release()


def new_run_folder() -> RunFolder:
    """Return a new folder under `runs/`, named after the current time. It is not created yet."""
    return RunFolder(Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

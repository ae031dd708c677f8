"""Runs commands in turn under one deadline, so that a failing or overlong one costs the others nothing."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stage:
    """Describes one command, and how much of the time it may take."""

    name: str
    command: list[str]
    share: float
    """The stage's part of the time, in proportion to the other stages' shares."""


@dataclass(frozen=True)
class Outcome:
    """Records how a stage ended."""

    name: str
    status: int | None
    """The exit status, or None if the time ran out."""
    seconds: float
    last_line: str

    def __str__(self) -> str:
        result = {0: "passed", None: "RAN OUT OF TIME"}.get(self.status, f"FAILED with status {self.status}")
        return f"{self.name}: {result} after {self.seconds:.0f} s. {self.last_line}".rstrip()


def run_stages(stages: list[Stage], seconds: float, output: Path, variables: dict[str, str]) -> Iterator[Outcome]:
    """Run the stages in order, and yield the outcome of each. `variables` are added to their environment.

    A stage's output goes straight to `output / "NAME.log"`. The time that it does not use goes to the later stages.
    """
    deadline = time.monotonic() + seconds
    for number, stage in enumerate(stages):
        started, log = time.monotonic(), output / f"{stage.name}.log"
        limit = (deadline - started) * stage.share / sum(later.share for later in stages[number:])
        status = _run(stage.command, limit, log, variables)
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
        yield Outcome(stage.name, status, time.monotonic() - started, lines[-1])


def _run(command: list[str], limit: float, log: Path, variables: dict[str, str]) -> int | None:
    """Run a command, and return its exit status, or None if it was killed after `limit` seconds."""
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | variables | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            process_group=0,
        )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its children too, or they would keep using the GPU
        process.wait()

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
    name: str
    command: list[str]
    share: float
    """Of the deadline, in proportion to the other stages' shares."""


@dataclass(frozen=True)
class Outcome:
    name: str
    status: int | None
    """None where its time ran out."""
    seconds: float
    last_line: str

    def __str__(self) -> str:
        verdict = {0: "passed", None: "RAN OUT OF TIME"}.get(self.status, f"FAILED with status {self.status}")
        return f"{self.name}: {verdict} after {self.seconds:.0f} s. {self.last_line}".rstrip()


def run_stages(stages: list[Stage], seconds: float, output: Path, variables: dict[str, str]) -> Iterator[Outcome]:
    """Each writes straight to `output / "NAME.log"`. The time that one leaves goes to those after it."""
    deadline = time.monotonic() + seconds
    for number, stage in enumerate(stages):
        started, log = time.monotonic(), output / f"{stage.name}.log"
        limit = (deadline - started) * stage.share / sum(each.share for each in stages[number:])
        status = _run(stage.command, limit, log, variables)
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""]
        yield Outcome(stage.name, status, time.monotonic() - started, lines[-1])


def _run(command: list[str], limit: float, log: Path, variables: dict[str, str]) -> int | None:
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
            os.killpg(process.pid, signal.SIGKILL)  # with its children, which would hold the GPU in the next stage
        process.wait()

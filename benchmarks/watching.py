"""Runs a process, and notes what a user would see while waiting: how long it is silent, and the time left it shows."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.measuring import SAME_ALLOCATOR

_STEP_LINE = re.compile(r"Step ([\d,]+)/([\d,]+) .* (\d+):(\d\d):(\d\d) left")
_LEAST_SECONDS_LEFT = 10
"""Shorter estimates are not judged, because they are rounded to seconds."""


@dataclass(frozen=True)
class Watched:
    """Contains the lines that a process printed, each with the seconds since its start."""

    lines: list[tuple[float, str]]
    seconds: float

    @property
    def longest_silence(self) -> float:
        moments = [0.0, *(moment for moment, _ in self.lines), self.seconds]
        return max(later - earlier for earlier, later in pairwise(moments))

    def time_left_error(self, after_share: float) -> float | None:
        """Return the largest relative error of the time left, among the lines after this share of the steps."""
        errors = []
        ended = next(moment for moment, line in self.lines if line.startswith("Done:"))
        for moment, line in self.lines:
            if found := _STEP_LINE.match(line):
                step, steps, hours, minutes, seconds = (int(part.replace(",", "")) for part in found.groups())
                true_seconds = ended - moment
                if step > after_share * steps and true_seconds >= _LEAST_SECONDS_LEFT:
                    errors.append(abs((3600 * hours + 60 * minutes + seconds) / true_seconds - 1))
        return max(errors, default=None)


def watch(words: list[str]) -> Watched:
    """Run Python with these arguments until it ends. Exit if it fails."""
    started, variables = time.perf_counter(), os.environ | SAME_ALLOCATOR
    command = [sys.executable, *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables) as job:
        assert job.stdout
        lines = [(time.perf_counter() - started, line) for line in job.stdout]
    if job.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{''.join(line for _, line in lines[-40:])}")
    return Watched(lines, time.perf_counter() - started)

"""Prints messages and progress bars. Text is never read as markup, since much of it comes from the user's data."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

from rich.console import Console
from tqdm import tqdm as plain_tqdm

Item = TypeVar("Item")

IN_NOTEBOOK = Console().is_jupyter
LOG_LINE_SECONDS = 10

# In a notebook, Rich would make a separate block of HTML of each line.
_OPTIONS: dict[str, Any] = {"force_jupyter": False, "force_terminal": False, "width": 115} if IN_NOTEBOOK else {}
console = Console(markup=False, highlight=False, emoji=False, **_OPTIONS)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, **_OPTIONS)


def say(text: str = "", style: str | None = None) -> None:
    """Print a line to stdout."""
    with _bars_hidden():
        console.print(text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    """Print a warning to stderr. Its further lines are indented, which shows that they belong to it."""
    with _bars_hidden():
        error_console.print("Warning: " + text.replace("\n", "\n  "), style="yellow")


def _bars_hidden() -> AbstractContextManager[Any]:
    """Return a context in which a line can be printed without running into an open progress bar."""
    return plain_tqdm.external_write_mode() if IN_NOTEBOOK or error_console.is_terminal else nullcontext()


warn_once = cache(warn)


def show_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Print each pair of a label and a text as one line, with the texts aligned."""
    for label, text in facts:
        say(f"  {label:<11}{text}")


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class ProgressBar:
    """Shows, as a context manager, how much of a job is done, and how long the rest will take.

    In a terminal or a notebook it is a tqdm bar. In a log file it is a plain line every few seconds, because a bar that
    is redrawn would make the file unreadable.

    Args:
        title: The name of the job.
        total: How many items the job has, or None if that is unknown.
        done: How many items were done before this bar began.
        stays: Whether a notebook still shows the bar when the job is over.
    """

    def __init__(self, title: str, total: int | None, done: int = 0, stays: bool = False) -> None:
        self.title, self.total, self.done = title, total, done
        self._done_at_start, self._stays, self._note = done, stays, ""
        self._seconds_left: float | None = None
        self._started = self._last_line = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        if IN_NOTEBOOK or error_console.is_terminal:
            from tqdm.auto import tqdm  # in a notebook, this import loads ipywidgets

            terminal = {"file": sys.stderr, "ncols": error_console.width - 1, "nrows": error_console.height}
            self._bar = tqdm(
                desc=self.title,
                total=self.total,
                initial=self.done,
                leave=IN_NOTEBOOK and self._stays,
                miniters=1,
                bar_format="{desc} {bar} {n:,}/{total:,}{postfix}" if self.total else "{desc} {n:,}{postfix}",
                **({"file": sys.stdout} if IN_NOTEBOOK else terminal),  # a notebook shows stderr as an error
            )
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int = 1, note: str = "", seconds_left: float | None = None) -> None:
        """Add `count` finished items. Without `seconds_left`, the time left follows from the mean speed so far."""
        self.done += count
        self._note, self._seconds_left = note, seconds_left
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str("  ".join(filter(None, [note, self._time_left(now)])), refresh=False)
            self._bar.update(count)
        elif now - self._last_line >= LOG_LINE_SECONDS:
            self._last_line = now
            error_console.print(self._log_line(now))

    def _log_line(self, now: float) -> str:
        if self.total is None:
            return f"{self.title} {self.done:,}  {self._note}".rstrip()
        counts = f"{self.title} {self.done:,}/{self.total:,}"
        return "  ".join(filter(None, [counts, self._note, self._time_left(now)]))

    def _time_left(self, now: float) -> str:
        if self.total is None or self.done == self._done_at_start:
            return ""
        seconds = self._seconds_left
        if seconds is None:
            seconds = (now - self._started) / (self.done - self._done_at_start) * (self.total - self.done)
        return f"{timedelta(seconds=round(seconds))} left"


def track(items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, and show a progress bar meanwhile."""
    with ProgressBar(title, total) as bar:
        for item in items:
            yield item
            bar.advance()


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def visible(text: str) -> str:
    """Return `text` with its control characters escaped, so that a row can neither hide them nor drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)

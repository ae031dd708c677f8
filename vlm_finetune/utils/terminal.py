"""Prints messages and progress bars. Text is never read as markup, since much of it comes from the user's data."""

import re
import sys
import threading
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
LOG_LINE_SECONDS = 4
_HEARTBEAT_CHECK_SECONDS = 0.25


class Heartbeat:
    """Shows that a command is still working, whenever it has printed nothing for a few seconds.

    It repeats the open progress bar, or else says how long the work has taken. In a terminal, the next output replaces
    that line.
    """

    def __init__(self) -> None:
        self.bars: list[ProgressBar] = []
        self._last_output = self._last_beat = time.monotonic()
        self._is_on_screen = False
        self._stopped = threading.Event()
        self._stopped.set()

    def start(self) -> None:
        self._stopped = threading.Event()
        self.note_output()
        threading.Thread(target=self._watch, args=[self._stopped], name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self.note_output()

    def note_output(self) -> None:
        """Record that something is about to be printed, and make room for it."""
        self._last_output = time.monotonic()
        if self._is_on_screen:
            self._is_on_screen = False
            print("\x1b[K", end="", file=sys.stderr, flush=True)  # erases the line

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(_HEARTBEAT_CHECK_SECONDS):
            now = time.monotonic()
            if now - max(self._last_output, self._last_beat) < LOG_LINE_SECONDS:
                continue
            self._last_beat = now
            if innermost := self.bars[-1:]:
                innermost[0].show()
            else:
                self._is_on_screen = error_console.is_terminal
                line = f"Still working, after {now - self._last_output:.0f} seconds ..."
                print(line, end="\r" if self._is_on_screen else "\n", file=sys.stderr, flush=True)


class _Console(Console):
    """Tells the heartbeat about everything that it prints."""

    def print(self, *objects: Any, **options: Any) -> None:
        heartbeat.note_output()
        super().print(*objects, **options)


heartbeat = Heartbeat()

# In a notebook, Rich would make a separate block of HTML of each line.
_OPTIONS: dict[str, Any] = {"force_jupyter": False, "force_terminal": False, "width": 115} if IN_NOTEBOOK else {}
console = _Console(markup=False, highlight=False, emoji=False, **_OPTIONS)
error_console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, **_OPTIONS)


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
        self._ends_at = 0.0
        self._started = self._last_line = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Self:
        heartbeat.bars.append(self)
        if IN_NOTEBOOK or error_console.is_terminal:
            from tqdm.auto import tqdm  # in a notebook, this import loads ipywidgets

            heartbeat.note_output()
            terminal = {"file": sys.stderr, "ncols": error_console.width - 1, "nrows": error_console.height}
            self._bar = tqdm(
                desc=self.title,
                total=self.total,
                initial=self.done,
                leave=IN_NOTEBOOK and self._stays,
                miniters=1,
                bar_format="{desc} " + ("{bar} {n:,}/{total:,}" if self.total else "{n:,}") + " {elapsed}{postfix}",
                **({"file": sys.stdout} if IN_NOTEBOOK else terminal),  # a notebook shows stderr as an error
            )
        return self

    def __exit__(self, *_: object) -> None:
        heartbeat.bars.remove(self)
        if self._bar is not None:
            heartbeat.note_output()
            self._bar.close()

    def advance(self, count: int = 1, note: str = "", seconds_left: float | None = None, is_even: bool = True) -> None:
        """Add `count` finished items. Without `seconds_left`, the time left follows from the mean speed so far.

        Pass `is_even=False` in the middle of a batch, where that speed would mislead. The last estimate then stays.
        """
        self.done += count
        self._note, now = note, time.monotonic()
        if seconds_left is not None:
            self._ends_at = now + seconds_left
        elif is_even and self.total and self.done > self._done_at_start:
            self._ends_at = now + (now - self._started) / (self.done - self._done_at_start) * (self.total - self.done)
        if self._bar is not None:
            self._bar.set_postfix_str(self._details(now), refresh=False)
            self._bar.update(count)
        elif now - self._last_line >= LOG_LINE_SECONDS:
            self.show(now)

    def show(self, now: float | None = None) -> None:
        """Draw the bar again, or write its line to the log."""
        now = now or time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self._details(now))
            return
        self._last_line = now
        heartbeat.note_output()
        counts = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        print(f"{self.title} {counts}  {self._details(now)}".rstrip(), file=sys.stderr, flush=True)

    def _details(self, now: float) -> str:
        """Return the note and the time left. An estimate that has run out is not shown."""
        time_left = f"{timedelta(seconds=round(self._ends_at - now))} left" if self._ends_at >= now else ""
        return "  ".join(filter(None, [self._note, time_left]))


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

"""What the user sees. Nothing here reads text as markup, since much of it is the user's own."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

LOG_LINE_SECONDS = 10

console = Console(markup=False, highlight=False, emoji=False)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str = "", style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    error_console.print(f"Warning: {text}", style="yellow")


def show_facts(facts: Iterable[tuple[str, str]]) -> None:
    for label, text in facts:
        say(f"  {label:<11}{text}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class ProgressBar:
    """A bar with the time left, on stderr. In a log file it is a line every few seconds."""

    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self.title, self.total, self.done = title, total, done
        self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._bar = Progress(
            TextColumn(title, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=error_console,
            transient=True,
            redirect_stdout=console.is_terminal,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")

    def __enter__(self) -> Self:
        if error_console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if error_console.is_terminal:
            self._bar.stop()

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if error_console.is_terminal:
            self._bar.update(self._task, completed=self.done, note=note)
        elif now - self._last_line >= LOG_LINE_SECONDS:
            self._last_line = now
            error_console.print(self._log_line(now, note))

    def _log_line(self, now: float, note: str) -> str:
        if self.total is None:
            return f"{self.title} {self.done:,}  {note}".rstrip()
        seconds_each = (now - self._started) / max(self.done - self._done_at_start, 1)
        left = timedelta(seconds=round(seconds_each * (self.total - self.done)))
        return "  ".join(filter(None, [f"{self.title} {self.done:,}/{self.total:,}", note, f"{left} left"]))


def track(items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    with ProgressBar(title, total) as bar:
        for item in items:
            yield item
            bar.advance()

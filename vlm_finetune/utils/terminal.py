"""What the user sees. Nothing here reads text as markup, since much of it is the user's own."""

import html
import re
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

Item = TypeVar("Item")

IN_NOTEBOOK = Console().is_jupyter
LOG_LINE_SECONDS = 0.5 if IN_NOTEBOOK else 10

# In a notebook, Rich would make a block of HTML of each line, and need a widget for a bar.
_PLACE: dict[str, Any] = {"force_jupyter": False, "force_terminal": False, "width": 115} if IN_NOTEBOOK else {}
console = Console(markup=False, highlight=False, emoji=False, **_PLACE)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, **_PLACE)


def say(text: str = "", style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    error_console.print(f"Warning: {text}", style="yellow")


warn_once = cache(warn)


def show_facts(facts: Iterable[tuple[str, str]]) -> None:
    for label, text in facts:
        say(f"  {label:<11}{text}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class ProgressBar:
    """A bar with the time left, on stderr. In a log file it is a line every few seconds.

    In a notebook it is one output that is redrawn, and cleared at the end unless it `stays`.
    """

    def __init__(self, title: str, total: int | None, done: int = 0, stays: bool = False) -> None:
        self.title, self.total, self.done = title, total, done
        self._done_at_start, self._stays, self._note = done, stays, ""
        self._seconds_left: float | None = None
        self._output: Any = None
        self._started = self._last_line = time.monotonic()
        self._bar = Progress(
            TextColumn(title, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            TextColumn("{task.fields[left]}", style="progress.remaining", markup=False),
            console=error_console,
            transient=True,
            redirect_stdout=console.is_terminal,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="", left="")

    def __enter__(self) -> Self:
        if error_console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if error_console.is_terminal:
            self._bar.stop()
        elif IN_NOTEBOOK and self._stays:
            self._draw(self._log_line(time.monotonic()))
        elif self._output:
            self._output.update({"text/plain": ""}, raw=True)

    def advance(self, count: int = 1, note: str = "", seconds_left: float | None = None) -> None:
        """Count finished work. Without `seconds_left`, the rest is taken to go at the mean speed so far."""
        self.done, self._note, now = self.done + count, note, time.monotonic()
        self._seconds_left = seconds_left
        if error_console.is_terminal:
            self._bar.update(self._task, completed=self.done, note=note, left=self._time_left(now))
        elif now - self._last_line >= LOG_LINE_SECONDS:
            self._last_line = now
            (self._draw if IN_NOTEBOOK else error_console.print)(self._log_line(now))

    def _draw(self, line: str) -> None:
        from IPython.display import display

        bar = f'<progress value="{self.done}" max="{self.total}"></progress> ' if self.total else ""
        forms = {"text/plain": line, "text/html": bar + html.escape(line)}
        if self._output:
            self._output.update(forms, raw=True)
        else:
            self._output = display(forms, raw=True, display_id=True)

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
    with ProgressBar(title, total) as bar:
        for item in items:
            yield item
            bar.advance()


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def visible(text: str) -> str:
    """Control characters as escapes, so that a row can neither hide them nor drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)

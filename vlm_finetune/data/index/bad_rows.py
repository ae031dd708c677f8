"""Lists a dataset's bad rows in one message, in which each cause appears once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vlm_finetune.utils.terminal import counted

SHOWN_CAUSES = 20
SHOWN_LOCATIONS = 10
# This matches what differs between rows with one cause: a number, a path, an address or a quoted value.
_PARTICULAR = re.compile(r"(?<!\S)(?:'[^']*'|(?=\S*(?:[\d/\\]|\w\.\w))\S*[^\s.,:])")


@dataclass(frozen=True)
class Problem:
    """Represents a bad row: where it is in its file, and why it cannot be used."""

    location: str
    problem: str


def listing(name: str, problems: Iterable[Problem], count: int) -> str:
    """Return a message about the `count` bad rows of the dataset `name`, with the rows of each cause together."""
    examples: dict[str, list[Problem]] = {}
    counts: dict[str, int] = {}
    for problem in problems:
        cause = _PARTICULAR.sub("", problem.problem)
        if cause in counts or len(counts) < SHOWN_CAUSES:
            counts[cause] = counts.get(cause, 0) + 1
            if counts[cause] <= SHOWN_LOCATIONS:
                examples.setdefault(cause, []).append(problem)
    lines = [f"{name} has {counted(count, 'bad row')}:"]
    for cause, (first, *others) in examples.items():
        lines.append(f"  {first.location}: {first.problem}")
        if others:
            locations = [_short_form(problem, first) for problem in others]
            if counts[cause] > SHOWN_LOCATIONS:
                locations.append("...")
            lines.append(f"    The same in {counted(counts[cause] - 1, 'more row')}: {', '.join(locations)}")
    rest = count - sum(counts.values())
    if rest > 0:
        lines.append(f"  and {rest:,} more, with other causes.")
    return "\n".join(lines)


def _short_form(problem: Problem, first: Problem) -> str:
    """Return the row's location, with the first detail in which its message differs from that of `first`."""
    details = [word for word in _PARTICULAR.findall(problem.problem) if word not in _PARTICULAR.findall(first.problem)]
    return f"{problem.location} ({details[0][:200]})" if details else problem.location

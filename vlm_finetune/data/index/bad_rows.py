"""Reports bad rows together, each cause once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from vlm_finetune.utils.terminal import counted

SHOWN_CAUSES = 20
SHOWN_PLACES = 10
# What differs between rows with one cause: a number, a path, an address or a quoted value.
_PARTICULAR = re.compile(r"(?<!\S)(?:'[^']*'|(?=\S*(?:[\d/\\]|\w\.\w))\S*[^\s.,:])")


@dataclass(frozen=True)
class Problem:
    location: str
    problem: str


def listing(name: str, problems: Iterable[Problem], count: int) -> str:
    firsts: dict[str, list[Problem]] = {}
    counts: dict[str, int] = {}
    for each in problems:
        if (cause := _PARTICULAR.sub("", each.problem)) in counts or len(counts) < SHOWN_CAUSES:
            counts[cause] = counts.get(cause, 0) + 1
            if counts[cause] <= SHOWN_PLACES:
                firsts.setdefault(cause, []).append(each)
    lines = [f"{name} has {counted(count, 'bad row')}:"]
    for cause, (first, *others) in firsts.items():
        lines.append(f"  {first.location}: {first.problem}")
        if others:
            places = [_place(each, first) for each in others] + ["..."] * (counts[cause] > SHOWN_PLACES)
            lines.append(f"    The same in {counted(counts[cause] - 1, 'more row')}: {', '.join(places)}")
    rest = count - sum(counts.values())
    return "\n".join(lines + [f"  and {rest:,} more, with other causes."] * (rest > 0))


def _place(problem: Problem, first: Problem) -> str:
    own = [word for word in _PARTICULAR.findall(problem.problem) if word not in _PARTICULAR.findall(first.problem)]
    return problem.location + (f" ({own[0][:200]})" if own else "")

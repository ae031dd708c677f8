"""Reports bad rows together."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from vlm_finetune.terminal import counted

SHOWN = 50


@dataclass(frozen=True)
class Problem:
    location: str
    problem: str


def listing(name: str, problems: Iterable[Problem], count: int) -> str:
    shown = [f"  {each.location}: {each.problem}" for each in islice(problems, SHOWN)]
    more = [f"  and {count - len(shown):,} more."] if count > len(shown) else []
    return "\n".join([f"{name} has {counted(count, 'bad row')}:", *shown, *more])

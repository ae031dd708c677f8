"""What every source gives: records, each with its place."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_finetune.data.row import BadRow
from vlm_finetune.utils.errors import UserError

_SPLIT = re.compile(r"(?P<name>[\w.-]+)\s*(?P<slice>\[\s*(?P<start>-?\d+%?)?\s*:\s*(?P<stop>-?\d+%?)?\s*\])?")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Record:
    location: str
    fields: dict[str, Any] | BadRow
    """The row's columns, or why they cannot be read."""
    image_root: Path | None = None
    """Where its relative image paths start, once that is known."""
    blank_rows_before: int = 0
    """How many blank rows the source left out between the previous record and this one."""


@dataclass(frozen=True)
class Source:
    """Opening one reads no rows, so that an index of unchanged data is found at once."""

    name: str
    kind: str
    records: Callable[[], Iterator[Record]]
    image_roots: tuple[Path, ...]
    """Where relative image paths may start. The first is the data's own folder."""
    identity: Any
    """JSON that changes whenever the records may have."""
    known_count: int | None = None
    split: str | None = None
    """The name of the split that was taken, where the dataset has splits."""
    whole: "Source | None" = None
    """What it is a slice of."""
    counter: Callable[[], int] | None = None
    """A quicker way to count than to read."""

    def count(self) -> int:
        if self.counter:
            return self.counter()
        return sum(1 for _ in self.records()) if self.known_count is None else self.known_count


def split_name(split: str) -> str:
    return _parse_split(split)["name"]


def choose_split(split: str | None, available: Collection[str], dataset: str) -> str:
    """`val`, `valid` and `validation` are one name. None asks for held-out rows, or else for those that there are."""
    for wanted in ("validation", "test", "train") if split is None else (split_name(split),):
        alike = [name for name in available if _usual(name) == _usual(wanted)]
        if wanted in alike or len(alike) == 1:
            return wanted if wanted in alike else alike[0]
    if split is None and len(available) == 1:
        return next(iter(available))
    lacking = "validation or test split" if split is None else f"split {split_name(split)}"
    raise UserError(f"The dataset {dataset} has no {lacking}. Name one of these: {', '.join(sorted(available))}.")


def sliced(source: Source, split: str | None) -> Source:
    """The rows that a split such as `train[:10]` or `train[-5%:]` takes."""
    if split is None or not (match := _parse_split(split))["slice"]:
        return source
    count = cache(source.count)

    def bound(text: str | None) -> int | None:
        if text is None:
            return None
        number = round(int(text[:-1]) * count() / 100) if text.endswith("%") else int(text)
        return number if number >= 0 else max(count() + number, 0)

    def records() -> Iterator[Record]:
        return islice(source.records(), bound(match["start"]), bound(match["stop"]))

    identity = [source.identity, match["start"], match["stop"]]
    name = f"{source.name} {match['slice']}"
    return replace(source, name=name, records=records, identity=identity, known_count=None, counter=None, whole=source)


def file_stamp(path: Path) -> list[int] | None:
    """Changes when the file does. The change time cannot be set back, as the modification time can."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _usual(name: str) -> str:
    return SPLIT_WORDS.get(name.lower(), name.lower())


def _parse_split(split: str) -> re.Match[str]:
    match = _SPLIT.fullmatch(split.strip())
    if match is None:
        raise UserError(f"Cannot read the split {split!r}. Write a name, or a slice such as train[:10] or train[:5%].")
    return match

"""Defines `Source` and `Record`, which every reader returns, and the rules for split names and slices."""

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
    """Represents one item of a dataset as its file has it, before a layout turns it into a row."""

    location: str
    """Where the user can find the record, such as `rows.jsonl:12`."""
    fields: dict[str, Any] | BadRow
    """The record's columns, or the reason why they cannot be read."""
    image_root: Path | None = None
    """The folder where the record's relative image paths start, once that is known."""
    skipped_before: int = 0
    """How many rows were left out between the previous record and this one, being blank or dropped by a transform."""
    is_added: bool = False
    """Whether `data.transform` made this record from the same row as the previous record."""


@dataclass
class TransformCounts:
    """Says how many records `data.transform` has read, how many of them it dropped, and how many more it returned."""

    records: int = 0
    dropped: int = 0
    added: int = 0


@dataclass(frozen=True)
class Source:
    """Represents a dataset that has been opened, and whose records can be read any number of times.

    Opening a source reads no records, so the cached index of unchanged data is found at once.
    """

    name: str
    kind: str
    """The format's name for people, such as `JSON Lines`."""
    records: Callable[[], Iterator[Record]]
    image_roots: tuple[Path, ...]
    """The folders where relative image paths may start. The first is the dataset's folder."""
    identity: Any
    """A JSON value that changes whenever the records may have changed. It is part of the index's cache key."""
    known_count: int | None = None
    split: str | None = None
    """The name of the split that was taken, where the dataset has splits."""
    whole: "Source | None" = None
    """The full source, if this source is a slice of it."""
    counter: Callable[[], int] | None = None
    """A function that counts the records faster than reading them does."""
    transform_counts: TransformCounts | None = None
    """What `data.transform` did, if there is one. The counts are complete once all records have been read."""
    reads: tuple[str, ...] = ()
    """Glob patterns for the kinds of files that the reader of a folder accounts for, apart from images and videos."""
    doubt: str | None = None
    """A message, if something unexplained in the folder could be the answers. Such rows can only be predicted."""

    def count(self) -> int:
        """Return the number of records, by reading them if there is no faster way."""
        if self.counter:
            return self.counter()
        return sum(1 for _ in self.records()) if self.known_count is None else self.known_count


def split_name(split: str) -> str:
    """Return the name of a split without its slice, such as `train` for `train[:10]`."""
    return _parse_split(split)["name"]


def choose_split(split: str | None, available: Collection[str], dataset: str) -> str:
    """Return the available split that the user means. Raise UserError if there is none.

    `val`, `valid` and `validation` count as one name. With no `split`, take the validation split, or else the test
    split, or else the training split or the only split.
    """
    for wanted in ("validation", "test", "train") if split is None else (split_name(split),):
        synonyms = [name for name in available if _standard_split_name(name) == _standard_split_name(wanted)]
        if wanted in synonyms or len(synonyms) == 1:
            return wanted if wanted in synonyms else synonyms[0]
    if split is None and len(available) == 1:
        return next(iter(available))
    lacking = "validation or test split" if split is None else f"split {split_name(split)}"
    raise UserError(f"The dataset {dataset} has no {lacking}. Name one of these: {', '.join(sorted(available))}.")


def sliced(source: Source, split: str | None) -> Source:
    """Return the part of a source that a slice such as `train[:10]` or `train[-5%:]` selects."""
    if split is None:
        return source
    match = _parse_split(split)
    if not match["slice"]:
        return source
    count = cache(source.count)

    def bound(text: str | None) -> int | None:
        """Return the record number that one end of the slice means."""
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
    """Return numbers that change when the file changes, or None if the file is missing.

    They include the change time, because a user can set the modification time back but not the change time.
    """
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _standard_split_name(name: str) -> str:
    return SPLIT_WORDS.get(name.lower(), name.lower())


def _parse_split(split: str) -> re.Match[str]:
    """Split a text such as `train[:5%]` into its name and its bounds. Raise UserError if it has another form."""
    match = _SPLIT.fullmatch(split.strip())
    if match is None:
        raise UserError(f"Cannot read the split {split!r}. Write a name, or a slice such as train[:10] or train[:5%].")
    return match

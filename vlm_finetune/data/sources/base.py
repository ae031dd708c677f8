"""What every source gives: records, each with its place."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_finetune.data.conversation import BadRow
from vlm_finetune.errors import UserError

_SPLIT = re.compile(r"(?P<name>[\w.-]+)(\[\s*(?P<start>-?\d+%?)?\s*:\s*(?P<stop>-?\d+%?)?\s*\])?")


@dataclass(frozen=True)
class Record:
    location: str
    fields: dict[str, Any] | BadRow
    """The row's columns, or why they cannot be read."""


@dataclass(frozen=True)
class Source:
    name: str
    records: Callable[[], Iterator[Record]]
    count: int
    image_root: Path
    identity: Any
    """JSON that changes whenever the records may have."""


def select(split: str, count: int) -> range:
    """The rows that a split such as `train[:10]` or `train[-5%:]` takes out of `count`."""
    match = _SPLIT.fullmatch(split.strip())
    if match is None:
        raise UserError(f"Cannot read the split {split!r}. Write a name, or a slice such as train[:10] or train[:5%].")

    def bound(text: str | None) -> int | None:
        if text is None:
            return None
        return round(int(text[:-1]) * count / 100) if text.endswith("%") else int(text)

    return range(count)[bound(match["start"]) : bound(match["stop"])]


def file_stamp(path: Path) -> list[int]:
    """Changes when the file does. The change time cannot be set back, as the modification time can."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

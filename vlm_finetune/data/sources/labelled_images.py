"""What Pascal VOC and YOLO folders have in common: a label file for each image, and splits."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import SPLIT_WORDS, Record, Source, choose_split, file_stamp, sliced
from vlm_finetune.utils.errors import UserError

KINDS_OF_FOLDER = ("images", "jpegimages", "labels", "annotations")


def pairing_key(name: str) -> tuple[str, ...]:
    """Equal for an image and its labels, as in `images/train/a.jpg` and `labels/train/a.txt`."""
    *folders, file = name.split("/")
    return *(folder for folder in folders if folder.lower() not in KINDS_OF_FOLDER), file.rpartition(".")[0]


def splits_by_folder(names: Sequence[str], unlabelled: Container[str] = ()) -> dict[str, list[str]]:
    """By a folder such as `train` or `val2017` in each path. Empty where a labelled row's path has none."""
    splits: dict[str, list[str]] = {}
    for name in names:
        words = (folder.lower().rstrip("0123456789") for folder in name.split("/")[:-1])
        if word := next(filter(SPLIT_WORDS.__contains__, words), None):
            splits.setdefault(word, []).append(name)
        elif name not in unlabelled:  # a preview or a README.pdf must not join the test rows to the others
            return {}
    return splits


def labelled_source(
    folder: Path,
    kind: str,
    splits: Mapping[str, Sequence[str]] | Sequence[str],
    split: str | None,
    read: Callable[[str], tuple[str, dict[str, Any] | BadRow]],
    label_files: Iterable[Path],
) -> Source:
    """`read` gives the file that is a row's place, and its fields."""
    chosen = choose_split(split, splits, str(folder)) if isinstance(splits, Mapping) else None
    names = list(splits[str(chosen)] if isinstance(splits, Mapping) else splits)

    def records() -> Iterator[Record]:
        for name in names:
            place, fields = read(name)
            yield Record(str(folder / place), fields)

    content = hashlib.sha256(ascii([names, [(str(path), file_stamp(path)) for path in label_files]]).encode())
    identity = [str(folder), str(folder.resolve()), kind, content.hexdigest()]
    source = Source(str(folder), kind, records, (folder.absolute(),), identity, len(names))
    return sliced(replace(source, name=f"{folder} ({chosen})", split=chosen) if chosen else source, split)


def or_problem(read: Callable[[], dict[str, Any]]) -> dict[str, Any] | BadRow:
    """A label file that cannot be read spoils only its own row."""
    try:
        return read()
    except (BadRow, UserError) as problem:
        return BadRow(str(problem))

"""Provides helpers for Pascal VOC and YOLO folders, which both have a label file for each image."""

import hashlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import SPLIT_WORDS, Record, Source, choose_split, file_stamp, sliced
from vlm_finetune.data.sources.folder_splits import doubt_about_splits
from vlm_finetune.utils.errors import UserError

KINDS_OF_FOLDER = ("images", "jpegimages", "labels", "annotations")
_READS = {
    "Pascal VOC": ("*.xml", "*ImageSets/*", "label*map*", "classes.txt", *(f"*{word}*.txt" for word in SPLIT_WORDS)),
    "YOLO": ("*.txt", "*.yaml", "*.yml", "*.names", "*.labels", "*.data", "notes.json"),
}


def pairing_key(name: str) -> tuple[str, ...]:
    """Return a key that is equal for an image and its label file, as for `images/val/a.jpg` and `labels/val/a.txt`."""
    *folders, file = name.split("/")
    return *(folder for folder in folders if folder.lower() not in KINDS_OF_FOLDER), file.rpartition(".")[0]


def labelled_source(
    folder: Path,
    kind: str,
    splits: Mapping[str, Sequence[str]] | Sequence[str],
    split: str | None,
    read: Callable[[str], tuple[str, dict[str, Any] | BadRow]],
    label_files: Iterable[Path],
) -> Source:
    """Return a source with one record for each file name in the chosen split.

    Args:
        splits: The names in each split, or all names if the folder has no splits.
        read: Given a name, returns the file that messages show for the record, and the record's fields.
        label_files: The files whose changes make a cached index stale.
    """
    chosen = choose_split(split, splits, str(folder)) if isinstance(splits, Mapping) else None
    names = list(splits[str(chosen)] if isinstance(splits, Mapping) else splits)

    def records() -> Iterator[Record]:
        for name in names:
            file, fields = read(name)
            yield Record(str(folder / file), fields)

    content = hashlib.sha256(ascii([names, [(str(path), file_stamp(path)) for path in label_files]]).encode())
    identity = [str(folder), str(folder.resolve()), kind, content.hexdigest()]
    source = Source(str(folder), kind, records, (folder.absolute(),), identity, len(names), reads=_READS[kind])
    places = ", ".join(sorted({posixpath.dirname(name) or "." for name in names})[:3])
    if chosen is None:
        return sliced(replace(source, doubt=doubt_about_splits(folder, names)), split)
    return sliced(replace(source, name=f"{folder} ({chosen}: {places})", split=chosen), split)


def or_problem(read: Callable[[], dict[str, Any]]) -> dict[str, Any] | BadRow:
    """Return what `read` returns, or a BadRow if it fails, so that a broken label file spoils only its row."""
    try:
        return read()
    except (BadRow, UserError) as problem:
        return BadRow(str(problem))

"""A scanned dataset on disk. It is memory-mapped, so ranks and loader processes share one copy."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.conversation import Row
from vlm_finetune.data.encoding import EncodedRow
from vlm_finetune.files import write_json

INDEX_VERSION = 1
NO_IMAGE = -1

_FACTS = np.dtype(
    [(name, np.int64) for name in ("offset", "tokens", "labels", "prefix_tokens", "first_image", "image_count")]
)


class RowIndex:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return RowIndex, (self.folder,)

    def __len__(self) -> int:
        return len(self.facts)

    @cached_property
    def facts(self) -> NDArray[Any]:
        """For each row: its `tokens`, its `labels`, and its `prefix_tokens` up to the end of its first image."""
        return np.load(self.folder / "facts.npy", mmap_mode="r")

    @cached_property
    def image_numbers(self) -> NDArray[np.int64]:
        """The images of all rows, in order. Images with the same content have the same number."""
        return np.load(self.folder / "images.npy", mmap_mode="r")

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`images`: how many are distinct. `digest`: of the rows' text and images, wherever the files lie."""
        return dict(json.loads((self.folder / "summary.json").read_text(encoding="utf-8")))

    def row(self, number: int) -> Row:
        with (self.folder / "rows.jsonl").open("rb") as file:
            file.seek(self.facts["offset"][number])
            return Row.from_dict(json.loads(file.readline()))

    def images_of(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each image of these rows, and the place in `rows` of the row that has it."""
        counts, firsts = self.facts["image_count"][rows], self.facts["first_image"][rows]
        owners = np.repeat(np.arange(len(rows)), counts)
        within_row = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return self.image_numbers[firsts[owners] + within_row], owners

    def leading_images(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each row's first image, or `NO_IMAGE`."""
        leading = np.full(len(rows), NO_IMAGE)
        has_image = self.facts["image_count"][rows] > 0
        leading[has_image] = self.image_numbers[self.facts["first_image"][rows][has_image]]
        return leading


def write_index(folder: Path, rows: Iterable[tuple[Row, EncodedRow]]) -> None:
    facts, image_numbers = array("q"), array("q")
    number_of: dict[str, int] = {}
    content = hashlib.sha256()
    with (folder / "rows.jsonl").open("wb") as file:
        for row, encoded in rows:
            prefix = encoded.image_spans[0][1] if encoded.images else 0
            labels = int(encoded.supervised.sum())
            facts.extend([file.tell(), len(encoded), labels, prefix, len(image_numbers), len(row.images)])
            image_numbers.extend(number_of.setdefault(image.digest, len(number_of)) for image in row.images)
            turns = [[turn.role, turn.parts, turn.trained] for turn in row.turns]
            content.update(json.dumps([turns, [image.digest for image in row.images]]).encode())
            file.write(json.dumps(asdict(row)).encode() + b"\n")
    np.save(folder / "facts.npy", np.frombuffer(facts, dtype=_FACTS))
    np.save(folder / "images.npy", np.frombuffer(image_numbers, dtype=np.int64))
    write_json(folder / "summary.json", {"images": len(number_of), "digest": content.hexdigest()})

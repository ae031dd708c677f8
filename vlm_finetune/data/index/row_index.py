"""A scanned dataset on disk. It is memory-mapped, so ranks and loader processes share one copy."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.row_json import row_from_json
from vlm_finetune.data.linked_rows import Link
from vlm_finetune.data.media.likeness import HASH_BYTES
from vlm_finetune.data.row import (
    MediaFile,
    Row,
)
from vlm_finetune.utils.cache import CacheLease
from vlm_finetune.utils.errors import RunError
from vlm_finetune.utils.files import fingerprint, write_atomically

INDEX_VERSION = 13
DECODED_FILE = "decoded.npy"
NO_IMAGE = -1
Numbers = NDArray[np.int64]

_DECODED = np.dtype([("is_sound", bool), ("hash", np.uint8, HASH_BYTES)])


class RowIndex:
    def __init__(self, folder: Path, lease: CacheLease | None = None) -> None:
        self.folder, self._lease = folder, lease

    @staticmethod
    def leased(folder: Path) -> "RowIndex":
        """It is not evicted while the object lives."""
        return RowIndex(folder, CacheLease(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowIndex.leased, (self.folder,)

    def __len__(self) -> int:
        return len(self.facts)

    @cached_property
    def facts(self) -> NDArray[Any]:
        """For each row: its `tokens`, its `labels`, its `prefix_tokens` up to the end of its first image,
        a hash of that `prefix`, a hash of its `content`, whether it is `truncated`, the fields of its `Fork`,
        and the `identity` by which a later scan finds these."""
        return self._mapped("facts.npy")

    @cached_property
    def image_numbers(self) -> NDArray[np.int64]:
        """The images of all rows, in order. Images with the same content have the same number."""
        return self._mapped("images.npy")

    @cached_property
    def image_digests(self) -> NDArray[np.bytes_]:
        """By image number."""
        return self._mapped("digests.npy")

    @cached_property
    def links(self) -> NDArray[Any]:
        """What `links_of` gives for all rows: the number of the `row`, the `kind` of link, and its `name`."""
        return self._mapped("links.npy")

    def rows_without_group(self) -> Numbers:
        """Return the numbers of the rows that have no value in --group-column."""
        return np.setdiff1d(np.arange(len(self)), self.links["row"][self.links["kind"] == Link.GROUP])

    def decoded_images(self) -> NDArray[Any]:
        """Return by image number whether it has been decoded and `is_sound`, and its perceptual `hash` or zeros."""
        path = self.folder / DECODED_FILE
        return np.asarray(np.load(path)) if path.exists() else np.zeros(len(self.image_digests), dtype=_DECODED)

    def image_file(self, number: int) -> MediaFile:
        """Return the image with this number, as the first row that shows it names it."""
        digest = self.image_digests[number].decode()
        return next(file for file in self.row(self._first_rows[number]).all_images if file.digest == digest)

    @cached_property
    def _first_rows(self) -> Numbers:
        images, owners = self.images_of(np.arange(len(self)))
        return owners[np.unique(images, return_index=True)[1]]

    def row_digests(self, rows: Numbers) -> list[str]:
        """Return a digest of each row's text and images, which is the same wherever the row stands."""
        return [f"{content % 2**64:016x}" for content in self.facts["content"][rows].tolist()]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`images`: how many are distinct. `digest`: of the rows' text and images, wherever the files lie.

        Also how many rows are bad or truncated, and what the scan recognised.
        """
        return dict(json.loads((self.folder / "summary.json").read_text(encoding="utf-8")))

    def _mapped(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))  # a memmap is slow to index

    def row(self, number: int) -> Row:
        with (self.folder / "rows.jsonl").open("rb") as file:
            file.seek(self.facts["offset"][number])
            return row_from_json(json.loads(file.readline()))

    def encoded(self, number: int, encoder: RowEncoder) -> EncodedRow:
        """As it is trained, which may be cut short."""
        return self.sequences(number, encoder)[0]

    def sequences(self, number: int, encoder: RowEncoder) -> list[EncodedRow]:
        """Both sides of a pair, the chosen one first. Of a row without an answer, its prompt."""
        row, facts = self.row(number), self.facts[number]
        if not facts["labels"]:
            return [encoder.encode_prompt(row)]
        lengths = int(facts["tokens"]), int(facts["rejected_tokens"])
        sequences = []
        for side, counted in zip(row.sides, lengths, strict=False):
            encoded = encoder.encode(side)
            if len(encoded) < counted or (len(encoded) > counted and not facts["truncated"]):
                raise RunError(
                    f"{row.location} has {len(encoded):,} tokens, but {counted:,} were counted when the data was read. "
                    f"Delete the cached index {self.folder.parent} and start again. If that does not help, report it."
                )
            sequences.append(encoded.head(counted))
        return sequences

    def problems(self) -> Iterator[Problem]:
        """The rows that the scan left out."""
        with (self.folder / "bad_rows.jsonl").open(encoding="utf-8") as file:
            yield from (Problem(**json.loads(line)) for line in file)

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


def write_array(path: Path, values: NDArray[Any]) -> None:
    """Add a file to an index that other processes may be reading."""
    np.save(content := BytesIO(), values)
    write_atomically(path, content.getvalue())


class MixedIndex(RowIndex):
    """Each dataset keeps its own files, so that another mix scans nothing again. An image has one number in all."""

    def __init__(self, parts: dict[str, RowIndex]) -> None:
        folders = [part.folder for part in parts.values()]
        super().__init__(folders[0].with_name(fingerprint(*folders)))  # it only tells indexes apart
        self.parts, self._names = parts, list(parts)
        self.starts = np.cumsum([0, *map(len, parts.values())])
        """The number of each dataset's first row, and last the number of rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedIndex, (self.parts,)

    @cached_property
    def facts(self) -> NDArray[Any]:
        facts = np.concatenate([part.facts for part in self.parts.values()])
        earlier_images = np.cumsum([0, *(len(part.image_numbers) for part in self.parts.values())])
        facts["first_image"] += np.repeat(earlier_images[:-1], np.diff(self.starts))
        return facts

    @cached_property
    def image_numbers(self) -> Numbers:
        parts = zip(self.renumbered_images, self.parts.values(), strict=True)
        return np.concatenate([numbers[part.image_numbers] for numbers, part in parts])

    @property
    def renumbered_images(self) -> list[Numbers]:
        """For each dataset, the number that each of its own images has in the mix."""
        return np.split(self._images[1], np.cumsum([len(part.image_digests) for part in self.parts.values()])[:-1])

    @cached_property
    def links(self) -> NDArray[Any]:
        links = np.concatenate([part.links for part in self.parts.values()])
        links["row"] += np.repeat(self.starts[:-1], [len(part.links) for part in self.parts.values()])
        return links

    @cached_property
    def image_digests(self) -> NDArray[np.bytes_]:
        return self._images[0]

    @cached_property
    def _images(self) -> tuple[NDArray[np.bytes_], Numbers]:
        """Numbered as they first appear, as in the index of one file with all these rows."""
        digests = np.concatenate([part.image_digests for part in self.parts.values()])
        _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
        return digests[np.sort(firsts)], np.argsort(np.argsort(firsts))[kinds]

    @cached_property
    def summary(self) -> dict[str, Any]:
        summaries = [part.summary for part in self.parts.values()]
        digest = fingerprint([each["digest"] for each in summaries])
        return _merged(summaries) | {"images": len(self.image_digests), "digest": digest}

    def row(self, number: int) -> Row:
        place = int(self.places_of(number))
        name = self._names[place]
        return replace(self.parts[name].row(number - self.starts[place]), dataset=name)

    def problems(self) -> Iterator[Problem]:
        return chain.from_iterable(part.problems() for part in self.parts.values())

    def rows_in_part(self, rows: Numbers, place: int) -> Numbers:
        """Return those of these rows that belong to one dataset, by their numbers in its own index."""
        return np.asarray(rows[self.places_of(rows) == place] - self.starts[place])

    def places_of(self, rows: Numbers | int) -> Numbers:
        """The place of each row's dataset in `parts`."""
        return np.asarray(np.searchsorted(self.starts, rows, side="right") - 1)


def _merged(values: list[Any]) -> Any:
    """Counts are added, and names are listed once."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        return {key: _merged([each.get(key) for each in present]) for key in chain.from_iterable(present)}
    if isinstance(present[0], list):
        return list(dict.fromkeys(chain.from_iterable(present)))
    return ", ".join(dict.fromkeys(present)) if isinstance(present[0], str) else sum(present)

"""Reads a scanned dataset from the cache. Its arrays are memory-mapped, so ranks and loader processes share a copy."""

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

INDEX_VERSION = 16
"""Raise this when the files of an index, or the way in which rows are read, change. Old indexes are then not used."""
DECODED_FILE = "decoded.npy"
NO_IMAGE = -1
Numbers = NDArray[np.int64]

_DECODED = np.dtype([("is_sound", bool), ("hash", np.uint8, HASH_BYTES)])


class RowIndex:
    """Contains the good rows of one dataset, numbered from 0, with the token counts and the images of each."""

    def __init__(self, folder: Path, lease: CacheLease | None = None) -> None:
        self.folder, self._lease = folder, lease
        self.dataset_names: list[str] = []
        """The names of the datasets of a mix. The list is empty for a run without --mix."""

    @staticmethod
    def leased(folder: Path) -> "RowIndex":
        """Open an index, and keep the cache from evicting it for as long as the returned object lives."""
        return RowIndex(folder, CacheLease(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowIndex.leased, (self.folder,)

    def __len__(self) -> int:
        return len(self.facts)

    @property
    def datasets(self) -> list["RowIndex"]:
        """Return the index of each dataset in this one. Only a `MixedIndex` has more than one."""
        return [self]

    @cached_property
    def starts(self) -> Numbers:
        """Return the number of each dataset's first row, followed by the number of all rows."""
        return np.cumsum([0, *map(len, self.datasets)])

    def dataset_of(self, rows: Numbers | int) -> Numbers:
        """Return the position in `datasets` of each row's dataset."""
        return np.asarray(np.searchsorted(self.starts, rows, side="right") - 1)

    def rows_in_dataset(self, rows: Numbers, position: int) -> Numbers:
        """Return those of these rows that belong to `datasets[position]`, by their numbers in that index."""
        return np.asarray(rows[self.dataset_of(rows) == position] - self.starts[position])

    @property
    def renumbered_images(self) -> list[Numbers]:
        """Return, for each of `datasets`, the number that each of its images has in this index."""
        return [np.arange(len(self.image_digests))]

    @cached_property
    def facts(self) -> NDArray[Any]:
        """Return a structured array with these int64 columns for each row.

        - `tokens`: the length of the row, after truncation. For a pair, that of the chosen side.
        - `labels`: the number of tokens that carry loss.
        - `prefix_tokens`, `prefix`: the number of tokens up to the end of the first image, and a hash of them.
          Rows with the same `prefix` can share that part of a forward pass.
        - `first_image`, `image_count`: where the row's images are in `image_numbers`.
        - `content`: a hash of the row's text and images, which is the same for duplicates.
        - `truncated`: 1 if the row is cut to --max-length.
        - `shared`, `rejected_tokens`: see `Fork`.
        - `identity`: the hash by which a later scan reuses these numbers.
        - `offset`: where the row's line starts in rows.jsonl.
        """
        return self._mapped("facts.npy")

    @cached_property
    def image_numbers(self) -> NDArray[np.int64]:
        """Return the number of each image of each row, in order. Images with the same content have the same number."""
        return self._mapped("images.npy")

    @cached_property
    def image_digests(self) -> NDArray[np.bytes_]:
        """Return the digest of each distinct image, by its number."""
        return self._mapped("digests.npy")

    @cached_property
    def image_sizes(self) -> Numbers:
        """Return the width, the height and the `MediaKind` of each distinct image, shape (images, 3)."""
        return self._mapped("sizes.npy")

    @cached_property
    def links(self) -> NDArray[Any]:
        """Return the `links_of` of all rows, as a structured array with the columns `row`, `kind` and `name`."""
        return self._mapped("links.npy")

    def rows_without_group(self) -> Numbers:
        """Return the numbers of the rows that have no value in --group-column."""
        return np.setdiff1d(np.arange(len(self)), self.links["row"][self.links["kind"] == Link.GROUP])

    def decoded_images(self) -> NDArray[Any]:
        """Return for each image whether it is known to decode (`is_sound`), and its perceptual `hash` or zeros."""
        path = self.folder / DECODED_FILE
        return np.asarray(np.load(path)) if path.exists() else np.zeros(len(self.image_digests), dtype=_DECODED)

    def image_file(self, number: int) -> MediaFile:
        """Return the image with this number, as the first row that shows it names it."""
        digest = self.image_digests[number].decode()
        return next(file for file in self.row(self._first_rows[number]).all_images if file.digest == digest)

    @cached_property
    def _first_rows(self) -> Numbers:
        """Return the number of the first row that shows each image."""
        images, owners = self.images_of(np.arange(len(self)))
        return owners[np.unique(images, return_index=True)[1]]

    def row_digests(self, rows: Numbers) -> list[str]:
        """Return a digest of each row's text and images, which is the same wherever the row stands."""
        return [f"{content % 2**64:016x}" for content in self.facts["content"][rows].tolist()]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Return the totals of the scan, and what it recognised, such as the format and the layouts.

        `images` is the number of distinct images. `digest` covers the text and the images of all rows, and does not
        depend on where the files are. `bad_rows` and `truncated_rows` are counts.
        """
        return dict(json.loads((self.folder / "summary.json").read_text(encoding="utf-8")))

    def _mapped(self, name: str) -> NDArray[Any]:
        """Memory-map one of the index's arrays."""
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))  # A plain array is faster to index.

    def row(self, number: int) -> Row:
        """Read the row with this number from disk."""
        with (self.folder / "rows.jsonl").open("rb") as file:
            file.seek(self.facts["offset"][number])
            return row_from_json(json.loads(file.readline()))

    def encoded(self, number: int, encoder: RowEncoder) -> EncodedRow:
        """Return the row's tokens as they are trained, after truncation. For a pair, return the chosen side."""
        return self.sequences(number, encoder)[0]

    def sequences(self, number: int, encoder: RowEncoder) -> list[EncodedRow]:
        """Return the token sequences of a row: one for most rows, and the chosen and the rejected side for a pair.

        A row without an answer gives its prompt. Raise if a length differs from what the scan counted, because the loss
        is divided by those counts.
        """
        row, facts = self.row(number), self.facts[number]
        if row.record is not None:
            return [encoder.encode(row)]  # A user's collate_fn may be random, so the length is not checked.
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
        """Yield the bad rows that the scan left out."""
        with (self.folder / "bad_rows.jsonl").open(encoding="utf-8") as file:
            yield from (Problem(**json.loads(line)) for line in file)

    def images_of(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return two arrays: the number of each image of these rows, and the position of its row in `rows`."""
        counts, firsts = self.facts["image_count"][rows], self.facts["first_image"][rows]
        owners = np.repeat(np.arange(len(rows)), counts)
        within_row = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return self.image_numbers[firsts[owners] + within_row], owners

    def leading_images(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the number of each row's first image, or `NO_IMAGE` for a row without one."""
        leading = np.full(len(rows), NO_IMAGE)
        has_image = self.facts["image_count"][rows] > 0
        leading[has_image] = self.image_numbers[self.facts["first_image"][rows][has_image]]
        return leading


def write_array(path: Path, values: NDArray[Any]) -> None:
    """Save an array in an index's folder. The write is atomic, because other processes may be reading the index."""
    np.save(content := BytesIO(), values)
    write_atomically(path, content.getvalue())


class MixedIndex(RowIndex):
    """Contains the indexes of several datasets, joined end to end and read as one.

    Each dataset keeps its own files, so another mix of the same datasets scans nothing again. An image that several
    datasets show has one number in the mix.
    """

    def __init__(self, parts: dict[str, RowIndex]) -> None:
        folders = [part.folder for part in parts.values()]
        super().__init__(folders[0].with_name(fingerprint(*folders)))  # No such folder exists. It tells mixes apart.
        self._parts, self.dataset_names = parts, list(parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedIndex, (self._parts,)

    @property
    def datasets(self) -> list[RowIndex]:
        return list(self._parts.values())

    @property
    def renumbered_images(self) -> list[Numbers]:
        return np.split(self._images[1], np.cumsum([len(part.image_digests) for part in self.datasets])[:-1])

    @cached_property
    def facts(self) -> NDArray[Any]:
        facts = np.concatenate([part.facts for part in self.datasets])
        earlier_images = np.cumsum([0, *(len(part.image_numbers) for part in self.datasets)])
        facts["first_image"] += np.repeat(earlier_images[:-1], np.diff(self.starts))
        return facts

    @cached_property
    def image_numbers(self) -> Numbers:
        parts = zip(self.renumbered_images, self.datasets, strict=True)
        return np.concatenate([numbers[part.image_numbers] for numbers, part in parts])

    @cached_property
    def image_digests(self) -> NDArray[np.bytes_]:
        return self._images[0]

    @cached_property
    def image_sizes(self) -> Numbers:
        sizes = np.empty((len(self.image_digests), 3), dtype=np.int64)
        sizes[self._images[1]] = np.concatenate([part.image_sizes for part in self.datasets])
        return sizes

    @cached_property
    def _images(self) -> tuple[NDArray[np.bytes_], Numbers]:
        """Return the distinct digests of the mix, and the number in the mix of each dataset's images.

        Images are numbered as they first appear, as they would be in the index of one file with all these rows.
        """
        digests = np.concatenate([part.image_digests for part in self.datasets])
        _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
        return digests[np.sort(firsts)], np.argsort(np.argsort(firsts))[inverse]

    @cached_property
    def links(self) -> NDArray[Any]:
        links = np.concatenate([part.links for part in self.datasets])
        links["row"] += np.repeat(self.starts[:-1], [len(part.links) for part in self.datasets])
        return links

    @cached_property
    def summary(self) -> dict[str, Any]:
        summaries = [part.summary for part in self.datasets]
        digest = fingerprint([summary["digest"] for summary in summaries])
        return _merged(summaries) | {"images": len(self.image_digests), "digest": digest}

    def row(self, number: int) -> Row:
        """Return the row with this number, marked with the name of its dataset."""
        position = int(self.dataset_of(number))
        row = self.datasets[position].row(number - self.starts[position])
        return replace(row, dataset=self.dataset_names[position])

    def problems(self) -> Iterator[Problem]:
        return chain.from_iterable(part.problems() for part in self.datasets)


def _merged(values: list[Any]) -> Any:
    """Merge the summaries of several datasets: counts are added up, and each name is listed once."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        return {key: _merged([value.get(key) for value in present]) for key in chain.from_iterable(present)}
    if isinstance(present[0], list):
        return list(dict.fromkeys(chain.from_iterable(present)))
    return ", ".join(dict.fromkeys(present)) if isinstance(present[0], str) else sum(present)

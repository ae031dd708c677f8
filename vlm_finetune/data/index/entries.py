"""Makes the index's entry for a row, and writes the entries of a scan as the files that `RowIndex` reads."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from vlm_finetune.data.encoding.branches import UNFORKED, Fork
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.row_json import row_to_json, to_json, turns_without_media
from vlm_finetune.data.linked_rows import Link, links_of
from vlm_finetune.data.row import Frame, MediaFile, Row, VideoFile, origin_of

_COLUMNS = (
    "offset",
    "tokens",
    "labels",
    "prefix_tokens",
    "prefix",
    "first_image",
    "image_count",
    "content",
    "truncated",
    *Fork._fields,
    "identity",
)
_FACTS = np.dtype([(name, np.int64) for name in _COLUMNS])
_LINKS = np.dtype([("row", np.int64), ("kind", np.int64), ("name", "S32")])


class MediaKind(IntEnum):
    """Lists the kinds of file that count as an image."""

    IMAGE = 0
    PDF_PAGE = 1
    CLIP = 2


class TokenCounts(NamedTuple):
    """Contains the numbers about a row that only the tokenizer can give. `RowIndex.facts` describes them."""

    tokens: int
    labels: int
    prefix_tokens: int
    prefix: int
    truncated: bool = False
    fork: Fork = UNFORKED


class Entry(NamedTuple):
    """Contains all that the index stores about one row."""

    line: bytes
    """The row's line in rows.jsonl."""
    content: bytes
    """The row's text and the digests of its images. Two rows with the same content are duplicates."""
    identity: int
    """A hash of all that `counts` depends on, by which a later scan can reuse them.

    It is 0 if truncation dropped an image or a turn, because the counts alone cannot rebuild such an entry.
    It is also 0 with a user's collate_fn, which may read any column of the record.
    """
    counts: TokenCounts
    image_digests: tuple[str, ...]
    columns: bytes = b""
    """The columns that a reward function or a collate_fn reads. They enter the dataset's digest, but not `content`."""
    has_clips: bool = False
    links: tuple[tuple[Link, str], ...] = ()
    image_sizes: tuple[tuple[int, int, MediaKind], ...] = ()
    """The width, the height and the kind of each image in `image_digests`."""

    @classmethod
    def from_encoded(
        cls, whole: Row, kept: Row, encoded: EncodedRow, is_truncated: bool, fork: Fork = UNFORKED
    ) -> Self:
        """Return the entry of a row that has just been tokenized. `kept` is the part of it that truncation left."""
        only_in_rejected = kept.all_images[len(kept.images) :]
        digests = tuple(origin_of(image.digest) for image in (*encoded.images, *only_in_rejected))
        prefix = encoded.input_ids[: _prefix_length(encoded)].tolist()
        prefix_hash = short_hash(array("q", prefix).tobytes() + "".join(digests[:1]).encode())
        counts = TokenCounts(len(encoded), int(encoded.supervised.sum()), len(prefix), prefix_hash, is_truncated, fork)
        return cls.from_counts(whole, counts, kept, digests)

    @classmethod
    def from_counts(
        cls, whole: Row, counts: TokenCounts, kept: Row | None = None, digests: tuple[str, ...] | None = None
    ) -> Self:
        """Return the entry of a row whose tokens have been counted.

        `kept` and `digests` are the turns and the images that truncation left. By default that is all of them.
        """
        all_digests = tuple(image.digest for image in whole.all_images)
        kept = replace(kept, group=whole.group) if kept else whole
        digests = all_digests if digests is None else digests
        content = _content(whole, digests, counts.tokens if counts.truncated else None)
        if whole.rejected:
            content += json.dumps([turns_without_media(whole.rejected), counts.fork.rejected_tokens]).encode()
        is_reusable = kept == whole and digests == all_digests and whole.record is None
        identity = identity_of(whole) if is_reusable else 0
        columns = json.dumps(whole.columns).encode() if whole.columns else b""
        if whole.record is not None:
            columns += json.dumps(whole.record).encode()
        line = json.dumps(row_to_json(kept)).encode() + b"\n"
        has_clips = any(isinstance(image, VideoFile) for image in kept.all_images)
        sizes = {image.digest: (image.width, image.height, _kind(image)) for image in whole.all_images}
        image_sizes = tuple(sizes[digest] for digest in digests)
        return cls(line, content, identity, counts, digests, columns, has_clips, links_of(kept), image_sizes)


def _kind(image: MediaFile) -> MediaKind:
    if isinstance(image, VideoFile):
        return MediaKind.CLIP
    return MediaKind.PDF_PAGE if image.is_scalable else MediaKind.IMAGE


def _prefix_length(encoded: EncodedRow) -> int:
    """Return the number of tokens up to the end of the row's first image or clip, or 0 if it has none.

    For a model that attends to its prompt in both directions, the prefix is that whole prompt.
    """
    if encoded.prefix_length or not encoded.images:
        return encoded.prefix_length
    first = encoded.images[0]
    span_count = len(first.clip.times) if isinstance(first, Frame) else 1
    return encoded.image_spans[span_count - 1][1]


def _content(row: Row, digests: Sequence[str], truncated_to: int | None = None) -> bytes:
    """Return the row's text and image digests as bytes. Saved runs record their digest, so the form never changes."""
    content: list[Any] = [turns_without_media(row), digests]
    if truncated_to is not None:
        content.append(truncated_to)
    return to_json(content).encode()


def identity_of(row: Row) -> int:
    """Return a hash of the row's text and images, on both sides if it is a preference pair."""
    return short_hash(b"".join(_content(side, [image.digest for image in side.images]) for side in row.sides))


def short_hash(content: bytes) -> int:
    """Return a hash that fits into an int64."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def write_index(folder: Path, entries: Iterable[Entry | Problem]) -> dict[str, Any]:
    """Write the rows, the bad rows and the arrays of an index, and return the totals for its summary.json."""
    facts, image_numbers, image_sizes = array("q"), array("q"), array("q")
    number_of_image: dict[str, int] = {}
    links: list[tuple[int, Link, str]] = []
    dataset_digest = hashlib.sha256()
    row_count = bad_count = truncated_count = offset = 0
    has_clips = False
    with (folder / "rows.jsonl").open("wb") as rows, (folder / "bad_rows.jsonl").open("w") as bad_rows:
        for entry in entries:
            if isinstance(entry, Problem):
                bad_count += 1
                bad_rows.write(json.dumps(asdict(entry)) + "\n")
                continue
            counts, digests = entry.counts, entry.image_digests
            # These values are in the order of `_COLUMNS`.
            facts.extend([offset, counts.tokens, counts.labels, counts.prefix_tokens, counts.prefix])
            facts.extend([len(image_numbers), len(digests), short_hash(entry.content)])
            facts.extend([counts.truncated, *counts.fork, entry.identity])
            for digest, size in zip(digests, entry.image_sizes, strict=True):
                if digest not in number_of_image:
                    number_of_image[digest] = len(number_of_image)
                    image_sizes.extend(size)
                image_numbers.append(number_of_image[digest])
            links += [(row_count, *link) for link in entry.links]
            dataset_digest.update(entry.content + entry.columns)
            row_count += 1
            truncated_count += counts.truncated
            has_clips |= entry.has_clips
            offset += rows.write(entry.line)
    np.save(folder / "facts.npy", np.frombuffer(facts, dtype=_FACTS))
    np.save(folder / "links.npy", np.array(links, dtype=_LINKS))
    np.save(folder / "images.npy", np.frombuffer(image_numbers, dtype=np.int64))
    np.save(folder / "sizes.npy", np.frombuffer(image_sizes, dtype=np.int64).reshape(-1, 3))
    np.save(folder / "digests.npy", np.array(list(number_of_image), dtype="S32"))
    return {
        "images": len(number_of_image),
        "digest": dataset_digest.hexdigest(),
        "bad_rows": bad_count,
        "truncated_rows": truncated_count,
        "has_clips": has_clips,
    }

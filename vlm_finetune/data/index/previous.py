"""Lets a scan reuse the work of the previous scan, after the dataset has changed.

A result is looked up by all that it depends on: a file by its stamp (path, size and times), and a row by its text and
the digests of its images. The new scan still reads every record and follows every path, so nothing that is reused can
be stale.
"""

from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.encoding.branches import Fork
from vlm_finetune.data.index.entries import TokenCounts, short_hash
from vlm_finetune.data.index.row_index import DECODED_FILE, RowIndex


class _Table:
    """Maps a hash to a few integers. Unlike a dict, it takes little memory, and forked processes share it."""

    def __init__(self, hashes: NDArray[np.int64], values: NDArray[np.int64]) -> None:
        order = np.argsort(hashes)
        self._hashes, self._values = hashes[order], values[order]

    def get(self, key: int) -> Any:
        """Return the list of integers that is stored under this hash, or None."""
        position = self._hashes.searchsorted(key)
        if position < len(self._hashes) and self._hashes[position] == key:
            return self._values[position].tolist()
        return None


class PreviousIndex:
    """Contains the token counts and the image sizes from an earlier scan with the same settings, for lookup."""

    def __init__(self, index: RowIndex) -> None:
        self._index = index
        facts = index.facts[index.facts["identity"] != 0]
        names = [*TokenCounts._fields[:-1], *Fork._fields]
        self._rows = _Table(facts["identity"], np.stack([facts[name] for name in names], axis=1))
        # For each file, store where its images' JSON starts in stamps.jsonl, and how long it is.
        hashes, spans, offset = array("q"), array("q"), 0
        with (index.folder / "stamps.jsonl").open("rb") as lines:
            for line in lines:
                stamp, _, images = line.partition(b"\t")
                if images:
                    hashes.append(short_hash(stamp))
                    spans.extend([offset + len(line) - len(images), len(images)])
                offset += len(line)
            self._stamps = np.asarray(np.memmap(lines, mode="r")) if offset else np.zeros(0, np.uint8)
        self._digests, self._decoded = np.array(index.image_digests), index.decoded_images()
        self._files = _Table(np.array(hashes, dtype=np.int64), np.array(spans, dtype=np.int64).reshape(-1, 2))

    def __reduce__(self) -> tuple[Any, ...]:
        return PreviousIndex, (self._index,)

    def token_counts(self, identity: int) -> TokenCounts | None:
        """Return the counts of the row with this `identity_of`, or None if the previous scan had no such row."""
        found = self._rows.get(identity)
        if found is None:
            return None
        tokens, labels, prefix_tokens, prefix, truncated, *fork = found
        return TokenCounts(tokens, labels, prefix_tokens, prefix, bool(truncated), Fork(*fork))

    def files(self, stamp: str) -> str | None:
        """Return the JSON of the images in the file with this stamp, or None if the file is new or has changed."""
        found = self._files.get(short_hash(stamp.encode()))
        if found is None:
            return None
        start, length = found
        return self._stamps[start : start + length].tobytes().decode().removesuffix("\n")

    def copy_decoded_images(self, folder: Path) -> None:
        """Tell the new index in `folder` which of its images have been decoded, so that none is decoded again."""
        index = RowIndex(folder)
        decoded = index.decoded_images()
        _, now, before = np.intersect1d(index.image_digests, self._digests, assume_unique=True, return_indices=True)
        decoded[now] = self._decoded[before]
        np.save(folder / DECODED_FILE, decoded)

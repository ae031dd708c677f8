"""What an earlier scan with the same settings worked out, for a dataset that has changed since.

It is looked up by all that it depends on: a file by its stamp, and a row by its texts and its images' digests. Every
record is still read, and every path followed, so nothing here can be stale.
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
    """Whole numbers by hash. Unlike a dict, it is small, and forked processes share it."""

    def __init__(self, hashes: NDArray[np.int64], values: NDArray[np.int64]) -> None:
        order = np.argsort(hashes)
        self._hashes, self._values = hashes[order], values[order]

    def get(self, key: int) -> Any:
        place = self._hashes.searchsorted(key)
        return self._values[place].tolist() if place < len(self._hashes) and self._hashes[place] == key else None


class PreviousIndex:
    def __init__(self, index: RowIndex) -> None:
        self._index = index
        facts = index.facts[index.facts["identity"] != 0]
        names = [*TokenCounts._fields[:-1], *Fork._fields]
        self._rows = _Table(facts["identity"], np.stack([facts[name] for name in names], axis=1))
        hashes, places, at = array("q"), array("q"), 0
        with (index.folder / "stamps.jsonl").open("rb") as lines:
            for line in lines:
                if found := (parts := line.partition(b"\t"))[2]:
                    hashes.append(short_hash(parts[0]))
                    places.extend([at + len(line) - len(found), len(found)])
                at += len(line)
            self._stamps = np.asarray(np.memmap(lines, mode="r")) if at else np.zeros(0, np.uint8)
        self._digests, self._decoded = np.array(index.image_digests), index.decoded_images()
        self._files = _Table(np.array(hashes, dtype=np.int64), np.array(places, dtype=np.int64).reshape(-1, 2))

    def __reduce__(self) -> tuple[Any, ...]:
        return PreviousIndex, (self._index,)

    def token_counts(self, identity: int) -> TokenCounts | None:
        if (found := self._rows.get(identity)) is None:
            return None
        tokens, labels, prefix_tokens, prefix, truncated, *fork = found
        return TokenCounts(tokens, labels, prefix_tokens, prefix, bool(truncated), Fork(*fork))

    def files(self, stamp: str) -> str | None:
        """What the file with this line of stamps.jsonl held."""
        if (found := self._files.get(short_hash(stamp.encode()))) is None:
            return None
        return self._stamps[found[0] : sum(found) - 1].tobytes().decode()

    def copy_decoded_images(self, folder: Path) -> None:
        """An image that decoded then is not decoded again."""
        index = RowIndex(folder)
        decoded = index.decoded_images()
        _, now, before = np.intersect1d(index.image_digests, self._digests, assume_unique=True, return_indices=True)
        decoded[now] = self._decoded[before]
        np.save(folder / DECODED_FILE, decoded)

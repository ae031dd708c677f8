"""Finds the near copies among many images, in time that grows with the images and not with their pairs.

Each image looks for the nearest hash among its neighbours in a few sorted lists, and is compared with that image in
full. This repeats until it has no near hash left, or has been refused a few times. So the work for one image is
bounded, even where thousands of images look alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from vlm_finetune.data.index.parallel import map_in_order
from vlm_finetune.data.index.row_index import Numbers, write_array
from vlm_finetune.data.linked_rows import linked_groups
from vlm_finetune.data.media.images import content_digest
from vlm_finetune.data.media.likeness import HASH_BYTES, Thumbnail, show_same_picture
from vlm_finetune.data.row import BadRow, MediaFile
from vlm_finetune.utils.files import fingerprint
from vlm_finetune.utils.terminal import ProgressBar

Hashes = NDArray[np.uint8]
"""One perceptual hash in each row. A row of zeros stands for an image that is not compared."""

MOST_REFUSALS = 3
_NEIGHBOURS = 4  # This many hashes are tried on each side, in each sorted list.
_TASK_PAIRS = 32
# These are numbers of differing bits, out of 256. Unrelated images differ in about 128.
_WORTH_COMPARING = 64
_CLOSE_WITHOUT_COMPARING = 40
# A candidate is one integer, with the distance above the other image's number. So the least is the nearest.
_NUMBER_BITS = 40
_NO_CANDIDATE = (_WORTH_COMPARING + 1) << _NUMBER_BITS


@dataclass(frozen=True)
class Pictures:
    """Represents a set of distinct images, numbered from 0, with the digest and the perceptual hash of each."""

    digests: NDArray[np.bytes_]
    hashes: Hashes
    file: Callable[[int], MediaFile]
    """Returns the file of the image with this number. It is called only for the few that are compared in full."""

    def __len__(self) -> int:
        return len(self.digests)


def cached_copies(folder: Path, pictures: Pictures, known: Pictures | None = None) -> Numbers:
    """Return the pairs of near copies from `find_copies`, which are cached in the index's `folder`."""
    both = (side.digests.tobytes() + side.hashes.tobytes() for side in (pictures, known) if side is not None)
    path = folder / f"copies-{fingerprint(*map(content_digest, both))}.npy"
    with FileLock(folder.with_suffix(".lock")):
        if not path.exists():
            write_array(path, find_copies(pictures, known))
        return np.asarray(np.load(path))


def find_copies(pictures: Pictures, known: Pictures | None = None) -> Numbers:
    """Return pairs of near copies, enough of them to connect all copies of each picture.

    With `known`, each pair is instead the number of one of `pictures`, and the number of its copy in `known`.
    """
    others = pictures if known is None else known
    seeking = np.flatnonzero(pictures.hashes.any(axis=1))
    tried, refusals = np.full(len(pictures), -1), np.zeros(len(pictures), dtype=np.int64)
    copies = np.zeros((0, 2), dtype=np.int64)
    groups = np.arange(len(pictures)) if known is None else None
    while len(seeking):
        tried[seeking] = _nearest(pictures.hashes, others.hashes, seeking, tried, groups)
        seeking = seeking[tried[seeking] < _NO_CANDIDATE]
        distances, partners = np.divmod(tried[seeking], 1 << _NUMBER_BITS)
        pairs = np.stack([seeking, partners], axis=1)
        if known is None:
            pairs.sort()  # Two images that chose each other are then compared only once.
        is_copy, is_unreadable = _compare(pairs, _Comparer(pictures.file, others.file))
        if known is not None and is_unreadable.any():
            # An earlier run's file may be gone. The hash then decides, but only if no other image has a similar one.
            is_alone = _nearest(pictures.hashes, others.hashes, seeking, tried, None) == _NO_CANDIDATE
            is_copy |= is_unreadable & is_alone & (distances <= _CLOSE_WITHOUT_COMPARING) & (refusals[seeking] == 0)
        copies = np.concatenate([copies, pairs[is_copy]])
        refusals[seeking[~is_copy]] += 1
        if known is None:
            groups = copy_groups(len(pictures), copies)
        else:
            seeking = seeking[~is_copy]
        seeking = seeking[refusals[seeking] < MOST_REFUSALS]
    return copies


def copy_groups(count: int, copies: Numbers) -> Numbers:
    """Label `count` images so that the copies of one picture have the same label."""
    return linked_groups(count, np.repeat(np.arange(len(copies)), 2), copies.ravel())


def _nearest(hashes: Hashes, other_hashes: Hashes, seeking: Numbers, tried: Numbers, groups: Numbers | None) -> Numbers:
    """Return, for each image in `seeking`, the next candidate for a near copy, by the distance of the hashes.

    A candidate comes after the one that was last tried, and is outside the image's own group.

    The other hashes are sorted once from each of their bytes on. A copy differs in few bits, so in some of these
    orders it stands next to its original.
    """
    best = np.full(len(seeking), _NO_CANDIDATE)
    usable = np.flatnonzero(other_hashes.any(axis=1))
    if not len(usable):
        return best
    seeking_hashes, usable_hashes, last_tried = hashes[seeking], other_hashes[usable], tried[seeking]
    for first_byte in range(HASH_BYTES):
        keys = _sort_keys(usable_hashes, first_byte)
        order = np.argsort(keys, kind="stable")
        positions = np.searchsorted(keys[order], _sort_keys(seeking_hashes, first_byte))
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS + 1):
            partners = usable[order.take(positions + offset, mode="clip")]
            differing = seeking_hashes.view(np.uint64) ^ other_hashes[partners].view(np.uint64)
            candidates = np.bitwise_count(differing).sum(axis=1, dtype=np.int64) << _NUMBER_BITS | partners
            is_open = candidates > last_tried
            if groups is not None:
                is_open &= groups[seeking] != groups[partners]
            np.minimum(best, candidates, out=best, where=is_open)
    return best


def _sort_keys(hashes: Hashes, first_byte: int) -> NDArray[np.uint64]:
    """Return eight bytes of each hash as one integer, starting at `first_byte` and wrapping around at the end."""
    eight_bytes = hashes.take(range(first_byte, first_byte + 8), axis=1, mode="wrap")
    return eight_bytes.view(">u8").ravel().astype(np.uint64)


@dataclass
class _Comparer:
    """Compares pairs of images by their thumbnails. A worker process gets a copy of it."""

    first_file: Callable[[int], MediaFile]
    second_file: Callable[[int], MediaFile]

    def __call__(self, pairs: Numbers) -> list[bool | None]:
        """Return for each pair whether it shows the same picture, or None if one of its files cannot be read."""
        thumbnail = cache(Thumbnail.of)
        outcomes: list[bool | None] = []
        for first, second in pairs.tolist():
            try:
                one, other = thumbnail(self.first_file(first)), thumbnail(self.second_file(second))
            except BadRow:
                outcomes.append(None)
            else:
                outcomes.append(show_same_picture(one, other))
        return outcomes


def _compare(pairs: Numbers, comparer: _Comparer) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Compare these pairs of images on all cores. Return which pairs are copies, and which could not be read."""
    if not len(pairs):
        return np.zeros(0, dtype=bool), np.zeros(0, dtype=bool)
    distinct, positions = np.unique(pairs, axis=0, return_inverse=True)
    tasks = (distinct[start : start + _TASK_PAIRS] for start in range(0, len(distinct), _TASK_PAIRS))
    outcomes: list[bool | None] = []
    with ProgressBar("Comparing similar images", len(distinct)) as bar:
        for results in map_in_order(comparer, tasks):
            outcomes += results
            bar.advance(len(results))
    is_copy = np.array([outcome is True for outcome in outcomes], dtype=bool)
    is_unreadable = np.array([outcome is None for outcome in outcomes], dtype=bool)
    return is_copy[positions.ravel()], is_unreadable[positions.ravel()]

"""Decodes each image once before the first step, to find damaged images and to take the others' perceptual hashes.

The scan cannot do this, because it reads only the images' headers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.parallel import map_in_order
from vlm_finetune.data.index.row_index import DECODED_FILE, Numbers, RowIndex, write_array
from vlm_finetune.data.media.clips import require_decodable
from vlm_finetune.data.media.likeness import NO_HASH, perceptual_hash
from vlm_finetune.data.row import BadRow, MediaFile, VideoFile
from vlm_finetune.utils.terminal import ProgressBar

TASK_IMAGES = 16


def decode_images(index: RowIndex, rows: Numbers) -> NDArray[Any]:
    """Decode the images of these rows that have not been decoded before, and return `index.decoded_images()`."""
    with FileLock(index.folder.with_suffix(".lock")):
        decoded = index.decoded_images()
        images = np.unique(index.images_of(rows)[0])
        wanted = images[~decoded["is_sound"][images]]
        if len(wanted):
            tasks = (wanted[start : start + TASK_IMAGES] for start in range(0, len(wanted), TASK_IMAGES))
            with ProgressBar("Checking images", len(wanted)) as bar:
                for hashes in map_in_order(_Decoder(index), tasks):
                    for number, image_hash in hashes.items():
                        decoded[number] = image_hash is not None, np.frombuffer(image_hash or NO_HASH, np.uint8)
                    bar.advance(len(hashes))
            write_array(index.folder / DECODED_FILE, decoded)
    return decoded


def damaged_rows(index: RowIndex, rows: Numbers) -> list[Problem]:
    """Return a `Problem` for each of these rows that has an image that does not decode."""
    images, owners = index.images_of(rows)
    decodes = decode_images(index, rows)["is_sound"]
    causes: dict[MediaFile, str | None] = {}
    problems = []
    for row in map(index.row, np.unique(rows[owners[~decodes[images]]])):
        for image in row.all_images:
            if image not in causes:
                causes[image] = _cause(image)
        cause = next(filter(None, (causes[image] for image in row.all_images)), None)
        if cause:
            problems.append(Problem(row.location, cause))
    return problems


@dataclass
class _Decoder:
    """Decodes images of an index by their numbers. A worker process gets a copy of it."""

    index: RowIndex

    def __call__(self, numbers: Numbers) -> dict[int, bytes | None]:
        """Return the hash of each of these images, or None for one that does not decode."""
        hashes: dict[int, bytes | None] = {}
        for number in numbers.tolist():
            try:
                hashes[number] = _decode(self.index.image_file(number))
            except BadRow:
                hashes[number] = None
        return hashes


def _decode(image: MediaFile) -> bytes:
    """Decode an image or a clip, and return its perceptual hash. Raise `BadRow` if it is damaged.

    A clip gets no hash. A document gets one for its first page only, because many documents share a page of standard
    terms.
    """
    if isinstance(image, VideoFile) or image.page not in (None, 1):
        require_decodable(image)
        return NO_HASH
    return perceptual_hash(image)


def _cause(image: MediaFile) -> str | None:
    """Return why the image does not decode, or None if it does."""
    try:
        require_decodable(image)
    except BadRow as problem:
        return str(problem)
    return None

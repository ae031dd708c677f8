"""Tells whether two image files show the same picture after it was resized, recompressed or brightened.

A perceptual hash is a quick first test. It cannot be the only one, because different images may have almost the same
hash, as forms from one template do. So a comparison of thumbnails decides.
"""

from dataclasses import dataclass
from typing import Self

import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.row import MediaFile

HASH_BYTES = 32
NO_HASH = bytes(HASH_BYTES)

_HASH_SIDE = 16
_THUMBNAIL_SIDE = 256
_COMPARED_SIDE = 64
_LUMA = np.array([0.299, 0.587, 0.114])
# The following limits are in grey levels, from 0 to 255. benchmarks/near_copies.py measures what they find.
_BLANK_RANGE = 3
_NEARLY_WHITE = 250
_BRIGHTNESS_TOLERANCE = 8
_COLOUR_TOLERANCE = 12
_VISIBLE_EDIT = 16

Pixels = NDArray[np.float64]


def perceptual_hash(file: MediaFile) -> bytes:
    """Decode an image and return its 256-bit pHash. A blank image shows no picture, and gets `NO_HASH`."""
    is_large = min(file.width, file.height) >= 1024  # a JPEG is then decoded at an eighth of its size
    image = load_image(file, may_shrink=is_large).convert("L")
    small = image.resize((4 * _HASH_SIDE, 4 * _HASH_SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    if np.ptp(np.asarray(small)) <= _BLANK_RANGE:
        return NO_HASH
    return np.packbits(imagehash.phash(small, _HASH_SIDE).hash).tobytes()


@dataclass(frozen=True)
class Thumbnail:
    """Represents a small copy of an image, with the facts about the original that a comparison needs."""

    image: Image.Image
    original_size: tuple[int, int]
    brightest: int
    """The highest value in the original. A thumbnail blurs small highlights away."""

    @classmethod
    def of(cls, file: MediaFile) -> Self:
        """Decode an image and return its thumbnail."""
        image = load_image(file)
        size = min(image.width, _THUMBNAIL_SIDE), min(image.height, _THUMBNAIL_SIDE)
        return cls(image.resize(size, Image.Resampling.BILINEAR), image.size, int(np.max(image.getextrema())))


def show_same_picture(one: Thumbnail, other: Thumbnail) -> bool:
    """Return whether two thumbnails agree everywhere, once their sizes and brightness have been made equal."""
    if _differ_in_one_spot(one, other):
        return False
    darker, brighter = sorted((one, other), key=lambda thumbnail: np.asarray(thumbnail.image).mean())
    # Half of the smaller size hides which resampling filter a copy was made with.
    sides = zip(one.image.size, other.image.size, strict=True)
    width, height = (max(min(min(pair) // 2, _COMPARED_SIDE), 1) for pair in sides)
    source, target = (
        np.asarray(thumbnail.image.resize((width, height), Image.Resampling.BILINEAR), dtype=np.float64)
        for thumbnail in (darker, brighter)
    )
    expected = np.clip(source + np.polyval(_brightening(source, target, degree=2), source / 255), 0, 255)
    error, allowance = target - expected, 0.0
    if brighter.brightest >= _NEARLY_WHITE:
        allowance = _clipping_allowance(source, target, expected, darker.brightest)
    return bool(
        np.abs(error @ _LUMA).max() <= _BRIGHTNESS_TOLERANCE + allowance
        and np.abs(_averaged(error)).max() <= _COLOUR_TOLERANCE + allowance
        and _edge_correlation(expected @ _LUMA, target @ _LUMA) >= 0.95
    )


def _differ_in_one_spot(one: Thumbnail, other: Thumbnail) -> bool:
    """Return whether most detail is exactly equal and some is clearly not, as on a form with another number in it.

    Resizing, recompressing and brightening do the opposite: they change all detail a little.
    """
    if one.original_size != other.original_size:
        return False
    first, second = (np.asarray(thumbnail.image.convert("L"), dtype=np.int64) for thumbnail in (one, other))
    difference = np.abs(first - second)
    has_detail = (first != np.roll(first, 1, axis=0)) | (first != np.roll(first, 1, axis=1))
    return bool(difference.max() > _VISIBLE_EDIT and (difference[has_detail] == 0).sum() > has_detail.sum() / 2)


def _clipping_allowance(source: Pixels, target: Pixels, expected: Pixels, brightest: int) -> float:
    """Return the error to allow because brightening cut values off at white, in places too small for a thumbnail."""
    highest = brightest + np.polyval(_brightening(source, target, degree=1), brightest / 255)
    allowance = np.clip((highest - 255) / 2, 0, 30)
    if np.mean(source.min(axis=-1) >= _NEARLY_WHITE) > 0.05:
        # On white paper, brightening also makes thin strokes thinner.
        allowance = max(allowance, min(np.max(expected - source), 20))
    return float(allowance)


def _brightening(source: Pixels, target: Pixels, degree: int) -> Pixels:
    """Fit a polynomial that gives how much a pixel value rose from `source` to `target`, and return its coefficients.

    One polynomial serves all channels. Its argument is the source value on a scale from 0 to 1.
    """
    is_unclipped = target < _NEARLY_WHITE
    powers = np.vander(source[is_unclipped] / 255, degree + 1)
    ridge = 1e-3 * np.eye(degree + 1)  # a drawing may have fewer colours than the polynomial has terms
    return np.linalg.solve(powers.T @ powers + ridge, powers.T @ (target - source)[is_unclipped]).astype(np.float64)


def _averaged(error: Pixels) -> Pixels:
    """Average each channel over blocks of four pixels a side, because JPEG stores colour less finely."""
    channels = (Image.fromarray(channel.astype(np.float32)) for channel in np.moveaxis(error, -1, 0))
    return np.stack([np.asarray(channel.reduce(4)) for channel in channels])


def _edge_correlation(one: Pixels, other: Pixels) -> float:
    """Return the cosine similarity of the edges of two grey images.

    This tells faint images apart, whose pixel values are all close anyway.
    """
    first, second = (np.concatenate([np.diff(grey, axis=axis).ravel() for axis in (0, 1)]) for grey in (one, other))
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-9))

"""Applies the user's `data.augment` to training images, afresh at each visit and reproducibly."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from vlm_finetune.data.boxes import box_parts
from vlm_finetune.data.media.clips import load_frames, load_picture
from vlm_finetune.data.row import Frame, ImageFile, MediaFile, Row, VideoFile, origin_of
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import seed_of
from vlm_finetune.utils.user_code import UserFunction


@dataclass(frozen=True, kw_only=True)
class AugmentedImage(ImageFile):
    """Represents an image after augmentation. Its pixels are in memory, and not in the file at `path`."""

    picture: Image.Image = field(compare=False)

    def scaled(self, scale: float) -> Self:
        """Return the image unchanged, since even a PDF page has been drawn by now."""
        return self


@dataclass(frozen=True, kw_only=True)
class AugmentedVideo(VideoFile):
    """Represents a video after augmentation. Its frames are in memory, and not in the file at `path`."""

    frames: list[Image.Image] = field(compare=False)


def picture_of(file: MediaFile) -> Image.Image:
    """Return an image's pixels: the augmented ones if it has been augmented, or else those of its file."""
    if isinstance(file, Frame) and isinstance(file.clip, AugmentedVideo):
        return file.clip.frames[file.number]
    return file.picture if isinstance(file, AugmentedImage) else load_picture(file)


def frames_of(video: VideoFile) -> list[Image.Image]:
    """Return a video's chosen frames: the augmented ones if it has been augmented, or else those of its file."""
    return video.frames if isinstance(video, AugmentedVideo) else load_frames(video)


class Augmentation:
    """Wraps the user's function from one PIL image to another, such as a torchvision transform."""

    def __init__(self, function: Callable[[Image.Image], Image.Image]) -> None:
        self._function = UserFunction(function, "--augment")

    def apply(self, file: MediaFile, seed: int) -> MediaFile:
        """Return an augmented copy of an image or a video. The same file and seed always give the same result.

        All frames of a video use the same random numbers, so that a flip or a crop stays the same through the video.
        The copy has a new digest, so no stored features are found for it, and no other row shares its tokens.
        """
        origin = origin_of(file.digest)
        seed = seed_of(seed, origin)
        digest = f"{origin}-augmented.{seed}{file.digest.removeprefix(origin)}"
        if isinstance(file, VideoFile):
            frames = [self._call(frame.copy(), seed) for frame in load_frames(file)]
            return AugmentedVideo(**_values(file, VideoFile, digest), frames=frames)
        picture = self._call(load_picture(file), seed)
        return AugmentedImage(**_values(file, ImageFile, digest), picture=picture)

    def _call(self, image: Image.Image, seed: int) -> Image.Image:
        """Call the function, and scale its result back to the image's size, for which the tokens were counted."""
        size = image.size
        with seeded(seed):
            result = self._function(image)
        if not isinstance(result, Image.Image):
            raise UserError(
                f"--augment must return a PIL image, and returned a {type(result).__name__}. "
                "Leave out ToTensor and Normalize, because the model's processor does both."
            )
        return result.convert("RGB").resize(size, Image.Resampling.BICUBIC)


def _values(file: MediaFile, kind: type[MediaFile], digest: str) -> dict[str, Any]:
    """Return the fields that `file` has as a `kind`, with another digest."""
    return {declared.name: getattr(file, declared.name) for declared in fields(kind)} | {"digest": digest}


def refuse_boxes(rows: Iterable[Row]) -> None:
    """Raise a `UserError` if a row has boxes or points, which would be wrong after a flip, a crop or a rotation."""
    for row in rows:
        if any(box_parts(side.turns) for side in row.sides):
            raise UserError(
                f"{row.location} has boxes or points, and --augment cannot move them together with the image. "
                "Drop --augment, and put augmented copies of the images with their own boxes into the dataset."
            )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global random generators of Python, NumPy and torch's CPU in the block, and restore them after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

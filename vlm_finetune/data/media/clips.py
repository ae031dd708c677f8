"""Loads the frames of a clip, whether it is a video file or a list of images."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, sqrt
from typing import cast

from PIL import Image, ImageDraw, ImageFont, ImageOps

from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.media.videos import decode_video
from vlm_finetune.data.row import Frame, ImageFile, MediaFile, VideoFile
from vlm_finetune.utils.files import fingerprint

_SHEET_PIXELS = 1440


def clip_of_stills(stills: Sequence[MediaFile], times: Sequence[float], seconds: float) -> VideoFile:
    """Return a clip whose frames are these images, shown at these times in seconds."""
    first, digest = stills[0], fingerprint([still.digest for still in stills], times, seconds)
    images = cast(tuple[ImageFile, ...], tuple(stills))
    return VideoFile(first.path, digest, first.width, first.height, times=(*times,), seconds=seconds, stills=images)


@lru_cache(maxsize=1)  # a model without a video processor asks for the frames one by one
def load_frames(clip: VideoFile) -> list[Image.Image]:
    """Decode the chosen frames of a clip, and pad each to the size of the first."""
    frames, size = list(map(load_image, clip.stills)) or decode_video(clip), (clip.width, clip.height)
    return [frame if frame.size == size else ImageOps.pad(frame, size) for frame in frames]


def load_picture(file: MediaFile) -> Image.Image:
    """Decode an image or one frame. For a whole clip, return a contact sheet of its frames."""
    if isinstance(file, Frame):
        return load_frames(file.clip)[file.number].copy()
    return _sheet(file) if isinstance(file, VideoFile) else load_image(file)


def require_decodable(file: MediaFile) -> None:
    """Decode an image or a clip, only to raise BadRow if it is damaged."""
    if isinstance(file, VideoFile):
        load_frames(file)
    else:
        load_image(file, may_shrink=True)


def _sheet(clip: VideoFile) -> Image.Image:
    """Return one image that shows a clip's frames in a grid, each with its time."""
    columns = ceil(sqrt(len(clip.times)))
    side = max(_SHEET_PIXELS // columns, 16)
    frames = [ImageOps.contain(frame, (side, side), Image.Resampling.BILINEAR) for frame in load_frames(clip)]
    width, height = (length + side // 40 for length in frames[0].size)
    sheet = Image.new("RGB", (columns * width, ceil(len(frames) / columns) * height), "grey")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(side // 7)
    for number, (frame, time) in enumerate(zip(frames, clip.times, strict=True)):
        left, top = number % columns * width, number // columns * height
        sheet.paste(frame, (left, top))
        draw.text((left + 8, top), f"{time:.1f} s", "white", font, stroke_width=side // 80, stroke_fill="black")
    return sheet

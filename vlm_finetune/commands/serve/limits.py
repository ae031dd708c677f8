"""Defines the limits on one request, which keep it from stalling the server. docs/serving.md lists them."""

from collections.abc import Sequence

from vlm_finetune.data.row import BadRow, MediaFile, VideoFile

MAX_QUESTIONS, MAX_CHOICES, MAX_CHOICE_CHARACTERS = 400, 4096, 1000
MAX_MESSAGES = 1000
MAX_PARTS = 10_000
"""The most content parts and tool calls in all messages together."""
MAX_IMAGES = 64
"""The most images, documents and videos, however many pages or frames each one has."""
MAX_FRAMES = 512
"""The most images, pages and frames that are taken from videos, all together."""
MAX_IMAGE_MEGAPIXELS = 80
"""The largest size of one image, page or frame. Phones take photos of 12 to 64 megapixels."""
MAX_SCHEMA_CHARACTERS = 100_000
MAX_TOOL_CHARACTERS = 1_000_000
"""The most characters in the tool definitions and tool calls together."""
PAGE_SECONDS = 10
"""The time allowed to open a document or an image, or to draw one page of a PDF."""
MEDIA_SECONDS = 60
"""The time allowed to download and decode all the media of one request."""


def image_too_large() -> BadRow:
    """Return the error for an image that has more than `MAX_IMAGE_MEGAPIXELS`."""
    return BadRow(f"it has an image over the limit of {MAX_IMAGE_MEGAPIXELS * 10**6:,} pixels. Scale it down.")


def check_media(files: Sequence[MediaFile], max_megapixels: float) -> None:
    """Refuse media with too many pixels or frames. Only their sizes are needed, so nothing is decoded."""
    frames = pixels = 0
    for file in files:
        if file.width * file.height > MAX_IMAGE_MEGAPIXELS * 10**6:
            raise image_too_large()
        count = len(file.times) if isinstance(file, VideoFile) else 1
        frames += count
        pixels += count * file.width * file.height
    if frames > MAX_FRAMES:
        raise BadRow(f"its images, pages and video frames are over the limit of {MAX_FRAMES} in all. Send fewer.")
    if pixels > max_megapixels * 10**6:
        raise BadRow(
            f"its images, pages and video frames are over the limit of {max_megapixels * 10**6:,.0f} pixels in all. "
            "Send fewer or smaller ones, or raise the server's --max-megapixels."
        )

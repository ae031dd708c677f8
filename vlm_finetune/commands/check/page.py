"""Renders the result of `check` as one HTML file, which has no script and fetches nothing.

The page shows each image as the model gets it, by turning the processor's tensors back into pictures.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_finetune.commands.check.display import describe
from vlm_finetune.commands.check.samples import Sample
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.image_tokens import is_among_others
from vlm_finetune.data.media.clips import load_frames, load_picture
from vlm_finetune.data.media.thumbnails import jpeg_address, thumbnail_address
from vlm_finetune.data.row import BadRow, MediaFile, VideoFile
from vlm_finetune.utils.html import render_template
from vlm_finetune.utils.terminal import visible

MOST_BARS = 40
LISTED_BAD_ROWS = 1000
PAGE_BYTES = 40_000_000
QUALITY = 95  # The JPEG quality is high, so that any lost detail is due to the processor.


def render_page(
    statistics: dict[str, Any],
    facts: list[tuple[str, str]],
    lengths: Any,
    samples: Sequence[Sample],
    encoder: RowEncoder,
) -> str:
    """Return the HTML of `check --report`. `lengths` has the number of tokens of each training row."""
    labels = sorted({box.label for sample in samples for box in sample.boxes})
    return render_template(
        __package__,
        "page.html.jinja",
        statistics=statistics,
        facts=facts,
        bad_rows=statistics["bad_rows"][:LISTED_BAD_ROWS],
        bars=_histogram(lengths),
        samples=samples,
        describe=describe,
        visible=visible,
        as_seen=ProcessedImages(encoder),
        thumbnail=cache(thumbnail_address),
        classes={label: number for number, label in enumerate(labels)},
    )


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Return the bars of a histogram of row lengths. Each bar covers the same number of lengths."""
    least = int(lengths.min())
    width = ceil((int(lengths.max()) - least + 1) / MOST_BARS)
    return [
        {"first": least + bar * width, "last": least + (bar + 1) * width - 1, "rows": rows}
        for bar, rows in enumerate(np.bincount((lengths - least) // width).tolist())
    ]


@dataclass(frozen=True)
class ProcessedImage:
    """Represents one image or clip after the processor has resized and tiled it, ready for the page."""

    pictures: list[tuple[str, int, int]]
    """The data URI, the width and the height of each picture."""
    note: str
    is_clip: bool = False


def seen_pictures(file: MediaFile, encoder: RowEncoder) -> list[Image.Image]:
    """Return the pictures that the model gets for a file: the resized image, its tiles, or a clip's frames.

    The list is empty if the model's family does not know how the processor arranges the pixels.
    """
    assert encoder.image_tokens is not None
    processor, pictures = encoder.spec.processor, []
    if encoder.video_tokens and isinstance(file, VideoFile):
        settings = processor.video_processor
        pixels = encoder.video_tokens.pixels(file, load_frames(file), torch.float32)
        found = encoder.video_tokens.format.pictures(processor, pixels)
    else:
        settings, size = processor.image_processor, encoder.image_tokens.fitted_size(file.width, file.height)
        pixels = encoder.image_tokens.pixels(load_picture(file), torch.float32, is_among_others(file))
        found = encoder.spec.family.pictures(encoder.image_tokens.processor_for(size), pixels, size)
    for values in found:
        values = values.permute(1, 2, 0)  # [channels, height, width] -> [height, width, channels]
        if getattr(settings, "do_normalize", False):
            values = values * torch.tensor(settings.image_std) + torch.tensor(settings.image_mean)
        if getattr(settings, "do_rescale", False):
            values = values / settings.rescale_factor
        pictures.append(Image.fromarray(values.round().clamp(0, 255).byte().numpy()))
    return pictures


class ProcessedImages:
    """Processes the images of one page, each only once, and counts the bytes that they add to the page."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder, self._room = encoder, PAGE_BYTES
        self._found: dict[MediaFile, ProcessedImage] = {}

    @property
    def is_full(self) -> bool:
        """Return whether the page is so large that it should take no more pictures."""
        return self._room <= 0

    def __call__(self, file: MediaFile) -> ProcessedImage:
        if file not in self._found:
            self._found[file] = self._process(file)
        self._room -= sum(len(address) for address, *_ in self._found[file].pictures)
        return self._found[file]

    def _process(self, file: MediaFile) -> ProcessedImage:
        """Run the processor on one file, and return its pictures as JPEGs with a caption."""
        try:
            pictures = seen_pictures(file, self._encoder)
        except BadRow:  # The page lists this image among the bad rows.
            return ProcessedImage([], "")
        if not pictures:
            return ProcessedImage([], "This model's pixels cannot be turned back into a picture.")
        sizes = " and ".join(dict.fromkeys(f"{picture.width} \u00d7 {picture.height}" for picture in pictures))
        parts = f", in {len(pictures)} pictures" if len(pictures) > 1 else ""
        shown = [(jpeg_address(picture, QUALITY), *picture.size) for picture in pictures]
        return ProcessedImage(shown, f"As the model gets it: {sizes}{parts}", isinstance(file, VideoFile))

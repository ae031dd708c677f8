"""The check as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import ceil
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from vlm_finetune.commands.check.display import describe
from vlm_finetune.commands.check.samples import Sample
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.image_tokens import is_among_others
from vlm_finetune.data.media.clips import load_frames, load_picture
from vlm_finetune.data.media.thumbnails import jpeg_address, thumbnail_address
from vlm_finetune.data.row import BadRow, MediaFile, VideoFile
from vlm_finetune.utils.terminal import visible

THUMBNAIL_PIXELS = 560
MOST_BARS = 40
LISTED_BAD_ROWS = 1000


def render_page(
    statistics: dict[str, Any],
    facts: list[tuple[str, str]],
    lengths: Any,
    samples: Sequence[Sample],
    encoder: RowEncoder,
) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html.jinja").render(
        statistics=statistics,
        facts=facts,
        bad_rows=statistics["bad_rows"][:LISTED_BAD_ROWS],
        bars=_histogram(lengths),
        samples=samples,
        describe=describe,
        visible=visible,
        as_seen=SeenImages(encoder),
        thumbnail=cache(partial(thumbnail_address, pixels=THUMBNAIL_PIXELS)),
    )


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Each bar covers equally many whole lengths."""
    least = int(lengths.min())
    width = ceil((int(lengths.max()) - least + 1) / MOST_BARS)
    return [
        {"first": least + bar * width, "last": least + (bar + 1) * width - 1, "rows": rows}
        for bar, rows in enumerate(np.bincount((lengths - least) // width).tolist())
    ]


PAGE_BYTES = 40_000_000
QUALITY = 95  # so that what cannot be read is the processor's doing


@dataclass(frozen=True)
class Seen:
    pictures: list[tuple[str, int, int]]
    """Each one's data URI, width and height."""
    note: str
    is_clip: bool = False


def seen_pictures(file: MediaFile, encoder: RowEncoder) -> list[Image.Image]:
    """The image, its tiles, or a clip's frames. Empty where it is not known how the processor lays pixels out."""
    assert encoder.image_tokens is not None
    processor, pictures = encoder.spec.processor, []
    if encoder.video_tokens and isinstance(file, VideoFile):
        settings, pixels = (
            processor.video_processor,
            encoder.video_tokens.pixels(file, load_frames(file), torch.float32),
        )
        found = encoder.video_tokens.format.pictures(processor, pixels)
    else:
        settings, image = processor.image_processor, encoder.image_tokens.fitted(load_picture(file))
        pixels = encoder.image_tokens.pixels(image, torch.float32, is_among_others(file))
        found = encoder.spec.family.pictures(processor, pixels, image.size)
    for values in found:
        values = values.permute(1, 2, 0)
        if getattr(settings, "do_normalize", False):
            values = values * torch.tensor(settings.image_std) + torch.tensor(settings.image_mean)
        if getattr(settings, "do_rescale", False):
            values = values / settings.rescale_factor
        pictures.append(Image.fromarray(values.round().clamp(0, 255).byte().numpy()))
    return pictures


class SeenImages:
    """For one page, which takes no more once it is large."""

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder, self._room = encoder, PAGE_BYTES
        self._found: dict[MediaFile, Seen] = {}

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    def __call__(self, file: MediaFile) -> Seen:
        if file not in self._found:
            self._found[file] = self._seen(file)
        self._room -= sum(len(address) for address, *_ in self._found[file].pictures)
        return self._found[file]

    def _seen(self, file: MediaFile) -> Seen:
        try:
            pictures = seen_pictures(file, self._encoder)
        except BadRow:  # the page names it among the bad rows
            return Seen([], "")
        if not pictures:
            return Seen([], "This model's pixels cannot be turned back into a picture.")
        sizes = " and ".join(dict.fromkeys(f"{each.width} \u00d7 {each.height}" for each in pictures))
        parts = f", in {len(pictures)} pictures" * (len(pictures) > 1)
        shown = [(jpeg_address(each, QUALITY), *each.size) for each in pictures]
        return Seen(shown, f"As the model gets it: {sizes}{parts}", isinstance(file, VideoFile))

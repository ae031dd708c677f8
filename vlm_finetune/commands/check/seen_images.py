"""Images as the model gets them: the processor's own tensors, turned back into pictures."""

from dataclasses import dataclass

import torch
from PIL import Image

from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.image_tokens import is_among_others
from vlm_finetune.data.media.clips import load_frames, load_picture
from vlm_finetune.data.media.thumbnails import jpeg_address
from vlm_finetune.data.row import BadRow, MediaFile, VideoFile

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

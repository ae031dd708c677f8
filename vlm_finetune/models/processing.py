"""Runs a model's processor on one image, with no text around it."""

from collections import Counter
from typing import Any

from PIL import Image

_NEED_IMAGE_MARKERS = ("HunYuanVLProcessor",)
"""These processors refuse an image's placeholder unless it stands between the markers that the chat template writes."""


def image_placeholder(processor: Any) -> str:
    """Return the text that a chat template writes for one image, or "" if the processor names none."""
    # Some processors have a placeholder that differs from the token that they repeat in its place.
    return str(getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", None) or "")


def process_image(processor: Any, image: Image.Image, among_others: bool = False, **options: Any) -> Any:
    """Run the processor on one image, or with `among_others` on two copies of it."""
    text, copies = image_placeholder(processor), 2 if among_others else 1
    if type(processor).__name__ in _NEED_IMAGE_MARKERS:
        text = processor.image_start_token + text + processor.image_end_token
    images = [image] * copies
    return processor(text=[text * copies], images=[images], add_special_tokens=False, return_tensors="pt", **options)


def image_token_count(processor: Any, image: Image.Image) -> int:
    """Return how many image tokens the processor gives this image. The few markers around them do not count."""
    return max(Counter(process_image(processor, image)["input_ids"][0].tolist()).values())

"""Defines the Mistral 3 family."""

from collections.abc import Hashable
from math import isqrt
from typing import Any

import torch

from vlm_finetune.models.families.base import Family


class Mistral3(Family):
    """Mistral 3 keeps an image's aspect ratio, and ends each row of the image's tokens with a marker."""

    mixes_image_and_text_rows = True
    only_embeds_images = True

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images, longest = processor.image_processor, max(isqrt(max_tokens), 2) * _token_side(processor)
        images.size = {"longest_edge": min(longest, images.size["longest_edge"])}

    def most_elongated(self, processor: Any) -> int | None:
        return int(processor.image_processor.size["longest_edge"] // 2)  # the shorter side must not round to nothing

    def least_width(self, processor: Any, height: int) -> int:
        # The model fails on an image of one token.
        return _token_side(processor) + 1 if height <= _token_side(processor) else 0

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        return processor.image_processor.size["longest_edge"] / max(width, height)

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        from transformers.models.pixtral.image_processing_pixtral import get_resize_output_image_size

        image, longest = torch.empty(3, height, width, device="meta"), processor.image_processor.size["longest_edge"]
        return tuple(get_resize_output_image_size(image, longest, _token_side(processor), "channels_first"))


def _token_side(processor: Any) -> int:
    """Return the side, in pixels, of the square that one image token covers."""
    return int(processor.patch_size * processor.spatial_merge_size)

"""Defines the family of every vision model that has none of its own. Its image budget is found by measuring."""

from bisect import bisect_left, bisect_right
from functools import cache
from typing import Any

from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig

from vlm_finetune.models.families.base import Family
from vlm_finetune.models.processing import image_token_count

_LIMITS = (
    ("max_patches", "min_patches"),
    ("max_tiles", "min_tiles"),
    ("max_num_tiles", "min_num_tiles"),
    ("max_crops", "min_crops"),
    ("max_slice_nums", "min_slice_nums"),
    ("max_image_tokens", "min_image_tokens"),
    ("longest_edge", "shortest_edge"),
    ("max_pixels", "min_pixels"),
)
"""The usual names of an image processor's upper and lower limit, as its attributes or as keys of its `size`."""
_MOST_TILES = 64
"""A limit up to this counts tiles. A higher one counts pixels or patches."""
_STEP = 0.99
"""Each limit that is tried is this share of the one before."""


class General(Family):
    """Stands for a model that follows the conventions of transformers, such as PaddleOCR-VL, GLM-OCR or GLM-4V.

    The names of the limits were checked against the image processors in transformers.
    """

    default_budget = 4096  # many of these models read documents, and small print needs the pixels

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        """Lower the processor's own limit until large images fit. Of equally good limits, take the lowest."""
        images = processor.image_processor
        values = vars(images) | dict(getattr(images, "size", None) or {})
        names = next((pair for pair in _LIMITS if isinstance(values.get(pair[0]), int)), None)
        if names is None:
            return
        own_limit, own_floor = values[names[0]], values.get(names[1])

        def set_limit(limit: int) -> None:
            _set(images, names[0], limit)
            if own_floor:  # a small image is enlarged with both sides rounded up, which can take four times the area
                _set(images, names[1], own_floor if limit == own_limit else min(own_floor, max(limit // 4, 1)))

        @cache
        def tokens_at(limit: int) -> int:
            set_limit(limit)
            strip = (768 * limit, 768) if limit <= _MOST_TILES else (3072, 1536)  # such a strip takes every tile
            try:
                return max(image_token_count(processor, Image.new("RGB", size)) for size in (strip, (2304, 2304)))
            except Exception:  # a processor refuses too low a limit in a way of its own
                return 0

        limit = own_limit
        if tokens_at(own_limit) > max_tokens:
            limits = sorted({max(round(own_limit * _STEP**step), 1) for step in range(1500)})
            fitting = bisect_right(limits, max_tokens, key=tokens_at)
            tokens = tokens_at(limits[fitting - 1]) if fitting else 0
            # Another shape of image could exceed the budget at a higher limit that gives these images no more tokens.
            limit = limits[bisect_left(limits, max(tokens, 1), key=tokens_at)]
            if tokens_at(limit) == tokens_at(own_limit):  # the processor overrides it, as DeepSeek-OCR 2's does
                limit = own_limit
        set_limit(limit)


def _set(images: Any, name: str, value: int) -> None:
    """Set one limit of an image processor, wherever it keeps that limit."""
    size = dict(getattr(images, "size", None) or {})
    if size.get(name):
        images.size = size | {name: value}
    if vars(images).get(name):
        setattr(images, name, value)


class Cohere2Vision(General):
    """Command A Vision does not scale its logits, although the config of its language model has a `logit_scale`."""

    def finish_logits(self, config: PreTrainedConfig, logits: Tensor) -> Tensor:
        return logits


class DeepseekOcr2(General):
    """DeepSeek-OCR 2 needs its adapter saved under the layer names of the published weights.

    PEFT renames `model.layers` to `model.language_model.layers` when it loads an adapter, even where that is done.
    """

    def saved_name(self, name: str) -> str:
        return name.replace(".language_model.layers.", ".layers.")

"""Defines the family of every vision model that has none of its own. Its image budget is found by measuring."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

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
        own_dense_limit = values.get(f"dense_{names[0]}")  # Granite Docling's higher limit for wide pages

        def set_limit(limit: int) -> None:
            _set(images, names[0], limit)
            if own_dense_limit:
                _set(images, f"dense_{names[0]}", own_dense_limit if limit == own_limit else limit)
            if own_floor:  # a small image is enlarged with both sides rounded up, which can take four times the area
                _set(images, names[1], own_floor if limit == own_limit else min(own_floor, max(limit // 4, 1)))

        @cache
        def tokens_at(limit: int) -> int:
            set_limit(limit)
            strip = (768 * limit, 768) if limit <= _MOST_TILES else (3072, 1536)  # such a strip takes every tile
            sizes = strip, strip[::-1], (2304, 2304)  # a model that ends each line with a token pays more for height
            try:
                return max(image_token_count(processor, Image.new("RGB", size)) for size in sizes)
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


class Hunyuan(General):
    """Stands for HunyuanOCR, whose positions include the number of each image in its row.

    transformers does not start that number again for each row of a batch, so we compute the positions row by row.
    """

    def mend(self, model: PreTrainedModel) -> None:
        inner = model.base_model
        inner.get_rope_index = partial(_positions_row_by_row, inner.get_rope_index)


def _positions_row_by_row(
    stock: Callable[..., tuple[Tensor, Tensor]],
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    image_grid_thw: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Call the model's `get_rope_index` for each row alone, and join the positions and their offsets."""
    if image_grid_thw is None or len(input_ids) == 1:
        return stock(input_ids, mm_token_type_ids, image_grid_thw, attention_mask)
    is_image = torch.nn.functional.pad((mm_token_type_ids == 1).int(), (1, 0))
    grids = image_grid_thw.split((is_image.diff() == 1).sum(dim=1).tolist())
    masks = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    rows = zip(input_ids.split(1), mm_token_type_ids.split(1), grids, masks.split(1), strict=True)
    positions, offsets = zip(*(stock(*row) for row in rows), strict=True)
    return torch.cat(positions, dim=1), torch.cat(offsets)


class DeepseekOcr2(General):
    """DeepSeek-OCR 2 needs its adapter saved under the layer names of the published weights.

    PEFT renames `model.layers` to `model.language_model.layers` when it loads an adapter, even where that is done.
    """

    def saved_name(self, name: str) -> str:
        return name.replace(".language_model.layers.", ".layers.")

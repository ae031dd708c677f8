"""Defines the LLaVA-NeXT and LLaVA-OneVision families."""

from collections.abc import Hashable, Sequence
from math import inf, isqrt
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from vlm_finetune.models.families.base import Family, Features, Pixels
from vlm_finetune.models.families.video import IS_CLIP, OneVisionVideo


class LlavaNext(Family):
    """LLaVA-NeXT shows an overview tile, and then the image in the grid of tiles that fits best, unpadded."""

    default_budget = 2928  # all of its grids, so that an adapter loads on the unchanged model
    mixes_image_and_text_rows = True
    only_embeds_images = True
    box_convention = "llava"

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images, (pixels, side) = processor.image_processor, self._tile(processor)

        def most_tokens(height: int, width: int) -> float:
            rows, columns = height // pixels * side, width // pixels * side
            return side**2 + min(rows * columns, self._most_tiles(processor) * side**2) + rows  # a token ends each row

        fitting = [grid for grid in images.image_grid_pinpoints if most_tokens(*grid) <= max_tokens]
        images.image_grid_pinpoints = fitting or [[pixels, pixels]]

    def config_changes(self, processor: Any, config: PreTrainedConfig) -> dict[str, Any]:
        # The model chooses an image's grid again, from a list of its own.
        grids = [list(grid) for grid in processor.image_processor.image_grid_pinpoints]
        return {} if grids == config.image_grid_pinpoints else {"image_grid_pinpoints": grids}

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        return max(min(high / height, wide / width) for high, wide in processor.image_processor.image_grid_pinpoints)

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, unpad_image

        pixels, side = self._tile(processor)
        grids = processor.image_processor.image_grid_pinpoints
        rows, columns = get_anyres_image_grid_shape((height, width), grids, pixels)
        return unpad_image(torch.empty(0, rows * side, columns * side), (height, width)).shape

    def feature_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> dict[str, Any]:
        return super().feature_inputs(model, input_ids, images) | {"image_sizes": input_ids.new_zeros(1)}

    def _tile(self, processor: Any) -> tuple[int, int]:
        """Return the side of a tile, in pixels and in tokens."""
        pixels = processor.image_processor.crop_size["height"]
        return pixels, pixels // processor.patch_size

    def _most_tiles(self, processor: Any) -> float:
        """Return the largest area, in tiles, that a grid's features may have. The model shrinks larger ones to it."""
        return inf


class LlavaOneVision(LlavaNext):
    """LLaVA-OneVision is like LLaVA-NeXT, but caps an image's features, and uses no grid for several images."""

    default_budget = 3699  # two by two tiles and the overview
    video = OneVisionVideo()
    shrinks_several_images = True

    def encode_image(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        if IS_CLIP not in pixels:
            return super().encode_image(model, pixels)
        inner: Any = model.base_model
        (embeds,) = inner.get_video_features(pixels["pixel_values"], return_dict=True).pooler_output
        # A clip's squares of tokens end with one newline, which only some versions of transformers have added here.
        frames = pixels["pixel_values"].shape[1]
        in_frames = frames * isqrt(len(embeds) // frames) ** 2
        return {"embeds": torch.cat([embeds[:in_frames], inner.image_newline[None].to(embeds)])}

    def _tile(self, processor: Any) -> tuple[int, int]:
        return processor.image_processor.size["height"], isqrt(processor.num_image_tokens)

    def _most_tiles(self, processor: Any) -> float:
        return 1.1**2 * int(processor.vision_aspect_ratio.rpartition("_")[2])  # a side may be a tenth too long

"""Defines the Idefics3 and SmolVLM families."""

from collections.abc import Hashable
from math import ceil, isqrt
from typing import Any

import torch
from torch import Tensor

from vlm_finetune.models.families.base import Family, Pixels
from vlm_finetune.models.families.video import VideoFormat
from vlm_finetune.models.image_fitting import fitting_of


class Idefics(Family):
    """Idefics3 and SmolVLM show an image as a grid of tiles, followed by one tile with an overview of it."""

    mixes_image_and_text_rows = True
    only_embeds_images = True
    batches_images = True

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        """Set the size at which an image of any shape fits. `tile_grids` gives an elongated image a larger one."""
        from vlm_finetune.models.families.lanczos import with_exact_lanczos

        images = processor.image_processor = with_exact_lanczos(processor.image_processor)
        tile_pixels = images.max_image_size["longest_edge"]
        tiles = max_tokens // processor.image_seq_len
        side = max(isqrt(max(tiles - 1, 0)), 1)  # a square image needs side * side tiles and the overview
        images.size = {"longest_edge": min(side * tile_pixels, images.size["longest_edge"])}
        if side == 1:
            images.do_image_splitting = False

    def tile_grids(self, processor: Any, max_tokens: int) -> list[list[int]]:
        """Return the grids that fit the budget. An image gets its stock grid, or else the longest one that fits.

        The processor resizes an image's long side to `longest_edge`, and stretches its short side to whole tiles.
        """
        images, tiles = processor.image_processor, max_tokens // processor.image_seq_len
        tile = images.max_image_size["longest_edge"]
        own_edge = images.size["longest_edge"] if images.do_image_splitting else tile
        longest = max([own_edge, *(edge for edge, _ in fitting_of(processor).canvases)])  # an export may have both
        grids: list[list[int]] = []
        for columns in range(ceil(longest / tile), 0, -1):
            edge = min(columns * tile, longest)
            for rows in range(1, columns + 1):
                fits = columns == 1 or columns * rows + 1 <= tiles  # one more tile has the overview
                short = edge * rows // columns
                if fits and (not grids or short * grids[-1][0] > grids[-1][1] * edge):
                    grids.append([edge, short])
        return grids

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        return processor.image_processor.size["longest_edge"] / max(width, height)

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        *tiles, overview = super().pictures(processor, pixels, size)
        _, rows, columns = processor.image_processor.get_number_of_image_patches(size[1], size[0], {})
        if not tiles or len(tiles) != rows * columns:
            return [*tiles, overview]
        strips = [torch.cat(tiles[row * columns : (row + 1) * columns], 2) for row in range(rows)]
        return [torch.cat(strips, 1), overview]

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        return tuple(processor.image_processor.get_number_of_image_patches(height, width, {}))


class SmolVLM2(Idefics):
    """SmolVLM2 is SmolVLM with a video processor."""

    video = VideoFormat()

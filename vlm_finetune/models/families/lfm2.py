"""Defines the LFM2-VL family."""

from collections.abc import Hashable
from functools import cache
from typing import Any

from torch import Tensor

from vlm_finetune.models.families.base import Family, Pixels


class Lfm2VL(Family):
    """LFM2-VL keeps a small image's aspect ratio. It shows a large image as a grid of tiles and a thumbnail."""

    mixes_image_and_text_rows = True
    only_embeds_images = True
    box_convention = "lfm2"

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images = processor.image_processor
        if max_tokens < images.max_image_tokens:
            # A small image is enlarged with both sides rounded up, which can take four times the least area.
            images.max_image_tokens, images.min_image_tokens = max_tokens, min(images.min_image_tokens, max_tokens // 4)
        thumbnail_tokens = images.max_image_tokens if images.use_thumbnail else 0
        tiles = (max_tokens - thumbnail_tokens) // _tile_tokens(images)
        if tiles < max(images.min_tiles, 2):
            images.do_image_splitting = False
        else:
            images.max_tiles = min(images.max_tiles, tiles)

    def most_elongated(self, processor: Any) -> int | None:
        return int(processor.image_processor.max_image_tokens)

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        images = processor.image_processor
        tokens = images.max_tiles * _tile_tokens(images) if images.do_image_splitting else images.max_image_tokens
        return _token_side(images) * (tokens / (width * height)) ** 0.5

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        from transformers.models.lfm2_vl.image_processing_lfm2_vl import find_closest_aspect_ratio, round_by_factor

        images = processor.image_processor
        side, patch, most = _token_side(images), images.encoder_patch_size, images.max_image_tokens
        thumbnail = images.smart_resize(height, width, images.downsample_factor, images.min_image_tokens, most, patch)
        area = max(patch, round_by_factor(width, side)) * max(patch, round_by_factor(height, side))
        if not images.do_image_splitting or area <= most * side**2 * images.max_pixels_tolerance:
            return thumbnail[0] * thumbnail[1]
        grids = _grids(images.min_tiles, images.max_tiles)
        grid = find_closest_aspect_ratio(width / height, grids, width, height, images.tile_size)
        return thumbnail[0] * thumbnail[1], grid

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        patch, pictures = processor.image_processor.encoder_patch_size, []
        for values, (rows, columns) in zip(pixels["pixel_values"], pixels["spatial_shapes"].tolist(), strict=True):
            patches = values[: rows * columns].reshape(rows, columns, patch, patch, 3)
            pictures.append(patches.permute(4, 0, 2, 1, 3).reshape(3, rows * patch, columns * patch))
        return pictures


def _token_side(images: Any) -> int:
    """Return the side, in pixels, of the square that one image token covers."""
    return int(images.encoder_patch_size * images.downsample_factor)


def _tile_tokens(images: Any) -> int:
    """Return the number of tokens in one tile."""
    return int(images.tile_size // _token_side(images)) ** 2


@cache
def _grids(least: int, most: int) -> list[tuple[int, int]]:
    """Return every grid of `least` to `most` tiles as (columns, rows), starting with the fewest tiles."""
    return [(n, tiles // n) for tiles in range(least, most + 1) for n in range(1, tiles + 1) if tiles % n == 0]

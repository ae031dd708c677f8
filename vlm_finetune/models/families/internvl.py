"""Defines the InternVL family."""

from collections.abc import Hashable
from typing import Any

from vlm_finetune.models.families.base import Family
from vlm_finetune.models.families.video import InternVLVideo


class InternVL(Family):
    """InternVL stretches an image to a grid of tiles. If there are several, a tile with an overview follows them."""

    default_budget = 3328  # twelve tiles and the overview, as in its authors' training
    video = InternVLVideo()
    mixes_image_and_text_rows = True
    only_embeds_images = True
    batches_images = True
    box_convention = "internvl"

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images, tiles = processor.image_processor, max_tokens // processor.image_seq_length
        images.max_patches = min(images.max_patches, max(tiles - 1, 1))
        images.min_patches = min(images.min_patches, images.max_patches)

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        images = processor.image_processor
        return images.size["width"] * (images.max_patches / (width * height)) ** 0.5

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        # The processor asks for tiles, whatever its image processor is set to.
        return int(processor.image_processor.get_number_of_image_patches(height, width, {"crop_to_patches": True}))

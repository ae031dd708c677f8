"""Defines the LLaVA-1.5 family."""

from collections.abc import Hashable
from typing import Any

from vlm_finetune.models.families.base import Family


class Llava(Family):
    """LLaVA-1.5 turns every image into one square, so no budget can change its number of tokens."""

    mixes_image_and_text_rows = True
    only_embeds_images = True
    batches_images = True
    box_convention = "llava"

    def pad_as_in_training(self, processor: Any) -> None:
        """Pad an image to a square with the mean colour, as the training and evaluation code of LLaVA does."""
        from transformers import LlavaImageProcessor

        images = processor.image_processor
        if getattr(images, "do_center_crop", False):
            processor.image_processor = LlavaImageProcessor.from_dict(images.to_dict() | {"do_pad": True})

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        side = processor.image_processor.size.get("shortest_edge")
        if not side:
            return super().page_scale(processor, width, height)
        return side / min(self.visible_size(processor, width, height))

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        # Pixtral has this model type too, and keeps an image's shape.
        return None if getattr(processor.image_processor, "do_center_crop", False) else (width, height)

    def visible_size(self, processor: Any, width: int, height: int) -> tuple[int, int]:
        images = processor.image_processor
        if not getattr(images, "do_center_crop", False):
            return width, height
        side = max(width, height) if getattr(images, "do_pad", False) else min(width, height)
        return side, side

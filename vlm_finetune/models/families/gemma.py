"""Defines the Gemma 3 and Gemma 4 families, in which an image's tokens may attend to each other in both directions."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from vlm_finetune.models.families.base import Family, Pixels
from vlm_finetune.models.families.video import Gemma4Video, placed_patches

# The only budgets that Gemma 4's processor takes.
_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)


class Gemma3(Family):
    """Gemma 3 resizes an image to one square. With "pan and scan", it adds crops of a long image."""

    mixes_image_and_text_rows = True
    only_embeds_images = True
    batches_images = True
    token_types = "token_type_ids"
    box_convention = "gemma"

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images = processor.image_processor
        if images.do_pan_and_scan and processor.image_seq_length * (1 + images.pan_and_scan_max_num_crops) > max_tokens:
            images.do_pan_and_scan = False

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        return processor.image_processor.size["width"] / min(width, height)

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        return (width, height) if processor.image_processor.do_pan_and_scan else None

    def sees_whole_image(self, config: PreTrainedConfig, sliding: bool) -> bool:
        return True


class Gemma4(Family):
    """Gemma 4 keeps an image's aspect ratio, and resizes it to one of a few fixed budgets of tokens."""

    mixes_image_and_text_rows = True
    token_types = "mm_token_type_ids"
    video = Gemma4Video()
    tower_targets = ("*_proj.linear",)
    box_convention = "gemma"

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images = processor.image_processor
        limit = min(max_tokens, images.max_soft_tokens)
        images.max_soft_tokens = max(
            (budget for budget in _GEMMA4_BUDGETS if budget <= limit), default=_GEMMA4_BUDGETS[0]
        )

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        images = processor.image_processor
        return images.patch_size * images.pooling_kernel_size * (images.max_soft_tokens / (width * height)) ** 0.5

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        images = processor.image_processor
        size, pooled = images.patch_size, images.pooling_kernel_size
        return tuple(get_aspect_ratio_preserving_size(height, width, size, images.max_soft_tokens * pooled**2, pooled))

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        patch = processor.image_processor.patch_size
        return [placed_patches(pixels["pixel_values"][0], pixels["image_position_ids"][0], patch)]

    def sees_whole_image(self, config: PreTrainedConfig, sliding: bool) -> bool:
        return sliding and config.get_text_config().use_bidirectional_attention == "vision"

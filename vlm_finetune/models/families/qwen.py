"""Defines the families from Qwen2-VL to Qwen4.

An image keeps its aspect ratio. Each of its tokens has a time, a row and a column as its position, which is called
M-RoPE (Wang et al. 2024, arXiv:2409.12191).
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.models.families.base import Family, Features, Pixels, joined
from vlm_finetune.models.families.own_methods import features_of
from vlm_finetune.models.families.qwen_patches import patch_layout
from vlm_finetune.models.families.video import CLIP_STEP, QwenVideo, TimestampedQwenVideo, clip_steps

_PROCESSOR_RATIO_LIMIT = 200


class Qwen2VL(Family):
    """Qwen2-VL cuts an image into patches, and merges each square of neighbouring patches into one token."""

    mixes_image_and_text_rows = True
    only_embeds_images = True
    batches_images = True
    host_inputs = ("image_grid_thw", CLIP_STEP)
    token_types = "mm_token_type_ids"
    video = QwenVideo()
    tower_targets = ("attn.qkv", "attn.proj")
    box_convention = "qwen2"

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        images = processor.image_processor
        max_pixels = min(max_tokens * (images.patch_size * images.merge_size) ** 2, images.size["longest_edge"])
        # A small image is enlarged with both sides rounded up, which can take four times the least area.
        images.size = {"shortest_edge": min(images.size["shortest_edge"], max_pixels // 4), "longest_edge": max_pixels}

    def most_elongated(self, processor: Any) -> int | None:
        images = processor.image_processor
        max_tokens = images.size["longest_edge"] // (images.patch_size * images.merge_size) ** 2
        return int(min(max_tokens, _PROCESSOR_RATIO_LIMIT))

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        return (processor.image_processor.size["longest_edge"] / (width * height)) ** 0.5

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        return int(processor.image_processor.get_number_of_image_patches(height, width, {}))

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        patch, merged = processor.image_processor.patch_size, processor.image_processor.merge_size
        _, rows, columns = pixels["image_grid_thw"][0].tolist()
        patches = pixels["pixel_values"].reshape(rows // merged, columns // merged, merged, merged, 3, -1, patch, patch)
        return [patches[..., 0, :, :].permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * patch, columns * patch)]

    def encode_image(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        return self.encode_images(model, [pixels])[0]

    def encode_images(self, model: PreTrainedModel, images: Sequence[Pixels]) -> list[Features]:
        """Encode images and clips in one pass. The tower tells them apart by their grids alone."""
        pixels = joined([{name: value for name, value in image.items() if name != CLIP_STEP} for image in images])
        grid = pixels["image_grid_thw"].cpu()
        layout = patch_layout(model.base_model.visual, grid)
        output = model.get_image_features(pixels["pixel_values"], grid, **layout, return_dict=True)
        encoded = []
        for number, image in enumerate(images):
            features = {**features_of(output, number), "grid": grid[number : number + 1]}
            if CLIP_STEP in image:
                features[CLIP_STEP] = image[CLIP_STEP].cpu()
            encoded.append(features)
        return encoded

    def positions(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Tensor:
        """Return positions of shape (4, 1, tokens): the index in the text, and then the three axes of M-RoPE."""
        axes, _ = model.base_model.get_rope_index(input_ids, **self._position_inputs(model, input_ids, images))
        return torch.cat([torch.arange(input_ids.shape[1])[None, None], axes])

    def _position_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Pixels:
        """Return the grids and the token types from which the model computes its M-RoPE positions.

        In `input_ids`, a clip consists of image tokens. Its token type is 2 (video), where an image's is 1.
        """
        inputs = self._token_type_inputs(model, input_ids)
        stills = [image for image in images if CLIP_STEP not in image]
        clips = [image for image in images if CLIP_STEP in image]
        if stills:
            inputs["image_grid_thw"] = torch.cat([still["grid"] for still in stills])
        if clips:
            inputs["video_grid_thw"] = torch.cat([clip["grid"] for clip in clips])
            patch_counts = torch.cat([image["grid"] for image in images]).prod(1)
            token_counts = patch_counts // model.base_model.visual.spatial_merge_size**2
            kinds = torch.tensor([2 if CLIP_STEP in image else 1 for image in images]).repeat_interleave(token_counts)
            types = inputs["mm_token_type_ids"]
            inputs |= {"mm_token_type_ids": types.masked_scatter(types.bool(), kinds.to(types)), **clip_steps(clips)}
        return {name: value.to(input_ids.device) for name, value in inputs.items()}


class Qwen25VL(Qwen2VL):
    """Qwen2.5-VL is the only Qwen that writes boxes in pixels of the resized image."""

    box_convention = "qwen2.5"

    def overflows_fp16(self, model: PreTrainedModel) -> list[nn.Module]:
        """Return the MLP of the tower's last block. The merger's norm makes its output small again."""
        return [model.base_model.visual.blocks[-1].mlp]

    def box_frame(self, processor: Any, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        images = processor.image_processor
        min_pixels, max_pixels = images.size["shortest_edge"], images.size["longest_edge"]
        height, width = smart_resize(height, width, images.patch_size * images.merge_size, min_pixels, max_pixels)
        return width, height


class Qwen35(Qwen2VL):
    """Qwen3.5 and Qwen4 treat images as Qwen2-VL does, and clips and boxes as Qwen3-VL does."""

    video = TimestampedQwenVideo()
    box_convention = "qwen3"


class Qwen3VL(Qwen2VL):
    """Qwen3-VL adds DeepStack: features from inside the tower are added to the states of the first language layers."""

    only_embeds_images = False
    video = TimestampedQwenVideo()
    box_convention = "qwen3"

"""Describes how each family with a video processor takes a clip. All other families get a clip's frames as images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_finetune.utils.errors import UserError

Tensors = dict[str, Tensor]

_GEMMA4_FRAME = 70
"""The most tokens of a frame in Gemma 4, which is its video processor's default and its lowest budget."""

CLIP_STEP = "clip_step"
"""The key that marks a Qwen clip's pixels and features. Its value is the seconds between the clip's pairs of frames.

The value is stored as the bits of a float32 in an integer tensor. A float tensor would be cast to the model's dtype,
which would round the positions that are computed from it.
"""

IS_CLIP = "is_clip"
"""The key that marks the pixels of a clip for LLaVA-OneVision, which encodes clips with a method of its own."""


class VideoFormat:
    """Describes how a model takes a clip. The defaults are SmolVLM2's: a frame is one tile, after its time."""

    def placeholder(self, processor: Any) -> str:
        """Return the text that the chat template writes for a clip, which the clip's tokens replace."""
        return str(processor.video_token)

    def frames_together(self, processor: Any) -> int:
        """Return how many consecutive frames the vision tower encodes as one."""
        return 1

    def options(self, processor: Any, frames: int) -> dict[str, Any]:
        """Return the video processor's options that keep a clip of this many frames within the image budget."""
        return {}

    def for_text(self, prepared: Tensors) -> Tensors:
        """Convert the processor's tensors to those from which its `replace_video_token` writes a clip's text."""
        return prepared

    def as_image(self, prepared: Tensors) -> Tensors:
        """Convert the video processor's tensors to the form that `Family.encode_image` takes."""
        return prepared

    def pictures(self, processor: Any, pixels: Tensors) -> list[Tensor]:
        """Turn the result of `as_image` back into frames of shape (3, height, width), for `check` to show."""
        return list(pixels["pixel_values"][0])

    def stock_inputs(
        self, processor: Any, input_ids: Tensor, in_clip: Tensor, rows: Sequence[list[Tensors]]
    ) -> Tensors:
        """Return the image and video inputs that the stock processor would make for a padded batch.

        `input_ids` and `in_clip` are (batch, tokens), and `in_clip` is true at the clips' tokens. `rows` has the
        tensors of each row's images and clips, in order.
        """
        return padded_tiles(rows)


class InternVLVideo(VideoFormat):
    """InternVL shows a frame as one tile, after a label with its number."""

    def options(self, processor: Any, frames: int) -> dict[str, Any]:
        return {"size": dict(processor.image_processor.size)}  # the tower takes tiles of one size

    def for_text(self, prepared: Tensors) -> Tensors:
        return {"pixel_values_videos": prepared["pixel_values"][None]}

    def pictures(self, processor: Any, pixels: Tensors) -> list[Tensor]:
        return list(pixels["pixel_values"])

    def stock_inputs(
        self, processor: Any, input_ids: Tensor, in_clip: Tensor, rows: Sequence[list[Tensors]]
    ) -> Tensors:
        return {"pixel_values": torch.cat([item["pixel_values"] for row in rows for item in row])}


class OneVisionVideo(VideoFormat):
    """LLaVA-OneVision shows a frame as one tile, pooled to a quarter of its tokens. Clips have a token of their own."""

    def options(self, processor: Any, frames: int) -> dict[str, Any]:
        return {"size": dict(processor.image_processor.size)}  # the tower takes tiles of one size

    def as_image(self, prepared: Tensors) -> Tensors:
        return {"pixel_values": prepared["pixel_values_videos"], IS_CLIP: torch.ones(1, dtype=torch.bool)}

    def stock_inputs(
        self, processor: Any, input_ids: Tensor, in_clip: Tensor, rows: Sequence[list[Tensors]]
    ) -> Tensors:
        clips = [item["pixel_values"] for row in rows for item in row if IS_CLIP in item]
        if len({clip.shape for clip in clips}) > 1:
            raise UserError(
                "Without the fast path, this model cannot take clips with different numbers of frames in one pass. "
                "If they are in different rows, pass --mbs 1 (to answer, --batch-size 1). "
                "If one row has them, lower --video-frames to the length of the shorter clip."
            )
        input_ids = input_ids.masked_fill((input_ids == processor.image_token_id) & in_clip, processor.video_token_id)
        inputs = {"input_ids": input_ids, "pixel_values_videos": torch.cat(clips)}
        images_by_row = [[item for item in row if IS_CLIP not in item] for row in rows]
        if images := [image for row in images_by_row for image in row]:
            inputs["pixel_values"] = pad_sequence([image["pixel_values"][0] for image in images], batch_first=True)
            inputs["image_sizes"] = torch.cat([image["image_sizes"] for image in images])
            inputs["batch_num_images"] = torch.tensor([len(row) for row in images_by_row if row])
        return inputs


class Gemma4Video(VideoFormat):
    """Gemma 4 shows a frame as a small image, after its time. The model treats it exactly as it does an image."""

    def options(self, processor: Any, frames: int) -> dict[str, Any]:
        return {"max_soft_tokens": _GEMMA4_FRAME}

    def for_text(self, prepared: Tensors) -> Tensors:
        positions = self.as_image(prepared)["image_position_ids"][0]
        return {"num_soft_tokens_per_video": ((positions[:, 0] >= 0).sum() * _GEMMA4_FRAME // len(positions))[None]}

    def as_image(self, prepared: Tensors) -> Tensors:
        patches, positions = prepared["pixel_values_videos"], prepared["video_position_ids"]
        return {"pixel_values": patches.flatten(0, -3), "image_position_ids": positions.flatten(0, -3)}

    def pictures(self, processor: Any, pixels: Tensors) -> list[Tensor]:
        frames = zip(pixels["pixel_values"], pixels["image_position_ids"], strict=True)
        return [placed_patches(*frame, processor.video_processor.patch_size) for frame in frames]

    def stock_inputs(
        self, processor: Any, input_ids: Tensor, in_clip: Tensor, rows: Sequence[list[Tensors]]
    ) -> Tensors:
        """Return the frames as images. Their patches are padded to those of an image, as the processor pads."""
        inputs = _token_types(processor, input_ids)
        for name, padding in (("pixel_values", 0), ("image_position_ids", -1)):
            pictures = [picture for row in rows for item in row for picture in item[name]]
            inputs[name] = pad_sequence(pictures, batch_first=True, padding_value=padding)
        return inputs


class QwenVideo(VideoFormat):
    """Qwen2-VL and Qwen2.5-VL encode pairs of frames, and have time as one axis of their positions."""

    def frames_together(self, processor: Any) -> int:
        return int(processor.video_processor.temporal_patch_size)

    def options(self, processor: Any, frames: int) -> dict[str, Any]:
        size = processor.video_processor.size
        budget = processor.image_processor.size["longest_edge"] * self._sharing_size(frames)
        max_pixels = min(budget, size["longest_edge"])
        return {"size": {"shortest_edge": min(size["shortest_edge"], max_pixels // 4), "longest_edge": max_pixels}}

    def _sharing_size(self, frames: int) -> int:
        """Return how many of a clip's frames count together against the video processor's limit on pixels."""
        return 1

    def as_image(self, prepared: Tensors) -> Tensors:
        step = torch.as_tensor(prepared.get("second_per_grid_ts", [0.0]), dtype=torch.float32)
        pixels = {"pixel_values": prepared["pixel_values_videos"], "image_grid_thw": prepared["video_grid_thw"]}
        return pixels | {CLIP_STEP: step.view(torch.int32)}

    def pictures(self, processor: Any, pixels: Tensors) -> list[Tensor]:
        patch, merged = processor.video_processor.patch_size, processor.video_processor.merge_size
        pairs, rows, columns = pixels["image_grid_thw"][0].tolist()
        cells = pixels["pixel_values"].reshape(
            pairs, rows // merged, columns // merged, merged, merged, 3, -1, patch, patch
        )
        return list(cells.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, rows * patch, columns * patch))

    def stock_inputs(
        self, processor: Any, input_ids: Tensor, in_clip: Tensor, rows: Sequence[list[Tensors]]
    ) -> Tensors:
        input_ids = input_ids.masked_fill((input_ids == processor.image_token_id) & in_clip, processor.video_token_id)
        inputs = {"input_ids": input_ids, **_token_types(processor, input_ids)}
        images = [item for row in rows for item in row if CLIP_STEP not in item]
        clips = [item for row in rows for item in row if CLIP_STEP in item]
        for items, pixels_name, kind in ((images, "pixel_values", "image"), (clips, "pixel_values_videos", "video")):
            if items:
                inputs[pixels_name] = torch.cat([item["pixel_values"] for item in items])
                inputs[f"{kind}_grid_thw"] = torch.cat([item["image_grid_thw"] for item in items])
        return inputs | clip_steps(clips)


class TimestampedQwenVideo(QwenVideo):
    """Qwen3-VL and Qwen3.5 write the time before each pair of frames, which has its own start and end markers."""

    def placeholder(self, processor: Any) -> str:
        return str(processor.vision_start_token + processor.video_token + processor.vision_end_token)

    def _sharing_size(self, frames: int) -> int:
        return frames


def _token_types(processor: Any, input_ids: Tensor) -> Tensors:
    """Return the input that is 0 at text, 1 at an image's tokens and 2 at a video's."""
    is_image, is_video = input_ids == processor.image_token_id, input_ids == processor.video_token_id
    return {"mm_token_type_ids": is_image + 2 * is_video}


def placed_patches(patches: Tensor, positions: Tensor, side: int) -> Tensor:
    """Turn Gemma 4's patches of one image, each with its column and row, into a picture: (3, height, width)."""
    columns, rows = (positions.amax(0) + 1).tolist()
    grid = patches[: rows * columns].reshape(rows, columns, side, side, 3)
    return grid.permute(4, 0, 2, 1, 3).reshape(3, rows * side, columns * side)


def padded_tiles(rows: Sequence[list[Tensors]]) -> Tensors:
    """Join the tiles of each row's images and clips, and pad the rows to one number of tiles, as Idefics3 expects."""
    example = next(media[0] for media in rows if media)
    inputs = {}
    for name, like in example.items():
        no_tiles = like[0, :0]
        tiles = [torch.cat([item[name][0] for item in media]) if media else no_tiles for media in rows]
        inputs[name] = pad_sequence(tiles, batch_first=True)
    return inputs


def clip_steps(clips: Sequence[Tensors]) -> Tensors:
    """Return the input by which Qwen2.5-VL spaces these clips' positions in time. For the other models it is empty."""
    steps = torch.cat([clip[CLIP_STEP] for clip in clips]).view(torch.float32)
    return {"second_per_grid_ts": steps} if steps.any() else {}

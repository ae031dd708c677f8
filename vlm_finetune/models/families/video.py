"""Describes how each family with a video processor takes a clip. All other families get a clip's frames as images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Tensors = dict[str, Tensor]

CLIP_STEP = "clip_step"
"""The key that marks a Qwen clip's pixels and features. Its value is the seconds between the clip's pairs of frames.

The value is stored as the bits of a float32 in an integer tensor. A float tensor would be cast to the model's dtype,
which would round the positions that are computed from it.
"""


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
        is_media = input_ids == processor.image_token_id
        is_video = is_media & in_clip
        inputs = {
            "input_ids": input_ids.masked_fill(is_video, processor.video_token_id),
            "mm_token_type_ids": is_media.long().masked_fill(is_video, 2),  # text is 0, an image 1 and a video 2
        }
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

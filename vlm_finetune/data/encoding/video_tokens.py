"""Works out which tokens stand for a video in a row, for a model that has a video processor."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from vlm_finetune.data.encoding.image_tokens import ImageTokens, cast_pixels
from vlm_finetune.data.row import BadRow, VideoFile
from vlm_finetune.models.families import Pixels
from vlm_finetune.models.families.video import VideoFormat
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import first_line

_MAX_CACHED_SIZES = 4096


class VideoTokens:
    """Turns a video into the text of its tokens, and its frames into the processor's pixel tensors.

    A video is written with image tokens, so that the rest of the code can treat videos and images alike. If the model
    has a separate video token, only the stock collator puts it back.
    """

    def __init__(self, spec: ModelSpec, format: VideoFormat, images: ImageTokens) -> None:
        self._processor, self.format, self._images = spec.processor, format, images
        self.placeholder = format.placeholder(spec.processor)
        self._shapes: dict[tuple[int, int, int], dict[str, Any]] = {}

    def expansion(self, clip: VideoFile) -> str:
        """Return the text that the processor puts in place of the video, with its timestamps. No frame is decoded."""
        key = clip.width, clip.height, len(clip.times)
        if key not in self._shapes:
            if len(self._shapes) >= _MAX_CACHED_SIZES:
                self._shapes.clear()
            try:
                prepared = self._process(clip, [Image.new("RGB", key[:2], "white")] * len(clip.times))
            except (ValueError, ZeroDivisionError) as error:
                raise BadRow(f"the model cannot take a video of {key[0]}x{key[1]}: {first_line(error)}") from error
            # Only the shape of the pixels is needed again, so they move to the meta device, which takes no memory.
            self._shapes[key] = {name: item.to("meta") if "pixel" in name else item for name, item in prepared.items()}
        inputs = self.format.for_text(self._shapes[key]) | {"video_metadata": [_metadata(clip)]}
        text = str(self._processor.replace_video_token(inputs, video_idx=0))
        return text.replace(self._processor.video_token, self._images.placeholder)

    def pixels(self, clip: VideoFile, frames: list[Image.Image], dtype: torch.dtype) -> Pixels:
        """Return the processor's tensors for one video, under the names that an image's tensors have."""
        return cast_pixels(self.format.as_image(self._process(clip, frames)), dtype)

    def _process(self, clip: VideoFile, frames: list[Image.Image]) -> dict[str, torch.Tensor]:
        """Run the processor on frames that are chosen already. Sampling them again would shift their timestamps."""
        frames = frames + frames[-1:] * (-len(frames) % self.format.frames_together(self._processor))
        prepared = self._processor(
            text=[self.placeholder],
            videos=[[np.stack([np.asarray(self._images.accepted(frame)) for frame in frames])]],
            video_metadata=[_metadata(clip)],
            do_sample_frames=False,
            input_data_format="channels_last",
            return_tensors="pt",
            **self.format.options(self._processor, len(frames)),
        )
        per_token = {*self._processor.tokenizer.model_input_names, "token_type_ids", "mm_token_type_ids"}
        return {name: value for name, value in prepared.items() if name not in per_token}


def _metadata(clip: VideoFile) -> VideoMetadata:
    """Describe a video to the processor, which computes a frame's time as its index divided by the frame rate.

    We give a rate of 1 and the times as the indices. That is exact even for a video whose frame rate varies.
    """
    return VideoMetadata(clip.seconds, fps=1.0, duration=clip.seconds, frames_indices=list(clip.times))

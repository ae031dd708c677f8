"""What a clip becomes in a row's tokens, for a model that has a video processor of its own."""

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

_REMEMBERED_SIZES = 4096


class VideoTokens:
    """A clip's features stand at image tokens, like an image's, so that all else treats the two alike.

    Where the model has a token of its own for videos, only the stock batch has it.
    """

    def __init__(self, spec: ModelSpec, format: VideoFormat, images: ImageTokens) -> None:
        self._processor, self.format, self._images = spec.processor, format, images
        self.placeholder = format.placeholder(spec.processor)
        self._shapes: dict[tuple[int, int, int], dict[str, Any]] = {}

    def expansion(self, clip: VideoFile) -> str:
        """The text that the processor puts in place of the clip, timestamps included. No frame is decoded."""
        if (key := (clip.width, clip.height, len(clip.times))) not in self._shapes:
            if len(self._shapes) >= _REMEMBERED_SIZES:
                self._shapes.clear()
            try:
                prepared = self._process(clip, [Image.new("RGB", key[:2], "white")] * len(clip.times))
            except (ValueError, ZeroDivisionError) as error:
                raise BadRow(f"the model cannot take a video of {key[0]}x{key[1]}: {first_line(error)}") from error
            self._shapes[key] = {name: each.to("meta") if "pixel" in name else each for name, each in prepared.items()}
        inputs = self._shapes[key] | {"video_metadata": [_metadata(clip)]}
        text = str(self._processor.replace_video_token(inputs, video_idx=0))
        return text.replace(self._processor.video_token, self._images.placeholder)

    def pixels(self, clip: VideoFile, frames: list[Image.Image], dtype: torch.dtype) -> Pixels:
        return cast_pixels(self.format.as_image(self._process(clip, frames)), dtype)

    def _process(self, clip: VideoFile, frames: list[Image.Image]) -> dict[str, torch.Tensor]:
        """The frames are chosen already. To sample them again would shift their timestamps."""
        frames = frames + frames[-1:] * (-len(frames) % self.format.frames_together(self._processor))
        prepared = self._processor(
            text=[self.placeholder],
            videos=[[np.stack([np.asarray(self._images.fitted(frame)) for frame in frames])]],
            video_metadata=[_metadata(clip)],
            do_sample_frames=False,
            input_data_format="channels_last",
            return_tensors="pt",
            **self.format.options(self._processor, len(frames)),
        )
        per_token = {*self._processor.tokenizer.model_input_names, "token_type_ids", "mm_token_type_ids"}
        return {name: value for name, value in prepared.items() if name not in per_token}


def _metadata(clip: VideoFile) -> VideoMetadata:
    """Processors divide a frame's index by the rate. At a rate of 1, the index is its time, which any rate can give."""
    return VideoMetadata(clip.seconds, fps=1.0, duration=clip.seconds, frames_indices=list(clip.times))

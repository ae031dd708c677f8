"""What the rest of the package needs to know about a kind of model."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

Pixels = dict[str, Tensor]
"""One image, as the processor prepares it."""

Features = dict[str, Tensor]
"""One image, as the tower and the connector encode it. Integer tensors stay on the CPU."""

_TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Family:
    """The conventions of transformers, which a family that we have never seen is assumed to follow.

    A wrong assumption costs speed and nothing else: each part of the fast path is compared with the stock
    forward pass before it is used. Instances hold no state.
    """

    mixes_image_and_text_rows = True
    """Whether one padded batch can hold rows with and without images."""

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        """Set the processor to spend at most `max_tokens` on an image, or as few as it can."""

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        """A value that is equal for image sizes that expand to the same tokens."""
        return width, height

    def default_targets(self, train_vision: bool) -> list[str]:
        return ["*_proj"]

    def encode_image(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        embeds = model.get_image_features(**pixels, return_dict=True).pooler_output
        return {"batched": embeds} if isinstance(embeds, Tensor) else {"embeds": torch.cat(list(embeds))}

    def feature_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> dict[str, Any]:
        """The arguments that stand in for pixels. `images` is not empty, and in the order of `input_ids`."""
        if "batched" in images[0]:
            embeds: Any = torch.cat([image["batched"] for image in images])
        else:
            embeds = [image["embeds"] for image in images]
        return {"mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=embeds)}}

    def positions(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Tensor:
        """The `position_ids` of one row, given as a batch of one on the CPU. Tokens are on the last axis."""
        return torch.arange(input_ids.shape[1])[None]

    def sees_whole_image(self, config: PreTrainedConfig, sliding: bool) -> bool:
        """Whether an image's tokens attend to each other both ways, in a sliding or in a full layer."""
        return False

    def why_no_packing(self, config: PreTrainedConfig) -> str | None:
        # Short rows would not show the difference that chunked attention makes, so this is not left to them.
        other = set(getattr(config.get_text_config(), "layer_types", None) or ()) - _TREE_LAYER_TYPES
        return f"the model has {', '.join(sorted(other))} layers" if other else None

    def finish_logits(self, config: PreTrainedConfig, logits: Tensor) -> Tensor:
        """What the model does to the output of its head."""
        text = config.get_text_config()
        if scale := getattr(text, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(text, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(text, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def image_only_layers(self, model: PreTrainedModel) -> list[nn.Module]:
        """Layers of the language model that a text-only batch skips. They are never sharded."""
        return []

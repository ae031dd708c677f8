"""What the rest of the package needs to know about a kind of model."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_finetune.models.families.masks import why_mask_is_unknown
from vlm_finetune.models.families.video import VideoFormat

Pixels = dict[str, Tensor]
"""One image, as the processor prepares it."""

Features = dict[str, Tensor]
"""One image, as the tower and the connector encode it. Integer tensors stay on the CPU.

The names say how the model laid its output out, which differs by family and by version of transformers.
"""


def joined(images: Sequence[Pixels]) -> Pixels:
    return {name: torch.cat([image[name] for image in images]) for name in images[0]}


class Family:
    """The conventions of transformers, which a family that we have never seen is assumed to follow.

    A wrong assumption costs speed and nothing else: each part of the fast path is compared with the stock
    forward pass before it is used. Instances hold no state.
    """

    mixes_image_and_text_rows = False
    """Whether the rows of one padded batch may differ in their number of images."""
    generates_from_features = True
    only_embeds_images = False
    """Whether all that the model does with an image's features is to put them in place of its tokens' embeddings."""
    batches_images = False
    """Whether `encode_images` is known to work."""
    token_types: str | None = None
    """The argument that marks image tokens, for a model whose mask or positions depend on it."""
    video: VideoFormat | None = None
    """None where a clip's frames are shown as images."""
    tower_targets: tuple[str, ...] = ()
    """Globs for the tower's attention projections, where they are not called `*_proj`."""
    box_convention = "plain"
    """Its name in `CONVENTIONS`."""
    shrinks_several_images = False
    """Whether the processor gives an image fewer tokens in a row that has others."""
    has_prefix = False
    """Whether all that comes before the answer attends to itself both ways."""
    chat_template: str | None = None
    """For a model that is published without one."""

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        """Set the processor to spend at most `max_tokens` on an image, or as few as it can."""

    def config_changes(self, processor: Any, config: PreTrainedConfig) -> dict[str, Any]:
        """What `from_pretrained` must be told, for the model to take this processor's images."""
        return {}

    def least_width(self, processor: Any, height: int) -> int:
        """Of an image of this height, if the model is to take it."""
        return 0

    def most_elongated(self, processor: Any) -> int | None:
        """The greatest ratio of an image's sides that the processor takes within its budget, if there is one."""
        return None

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        """By how much a page of this size is enlarged when it is drawn, so that it fills the budget."""
        return 2048 / max(width, height)

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        """A value that is equal for image sizes that expand to the same tokens."""
        return width, height

    def visible_size(self, processor: Any, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the centred area that the model sees of an image, in the image's pixels.

        The area is smaller than the image if the processor crops, and larger if it pads.
        """
        return width, height

    def box_frame(self, processor: Any, width: int, height: int) -> tuple[int, int] | None:
        """The size of the image that the model's boxes are pixels of. None where they are relative."""
        return None

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        """The pixels of an image of this size, each picture by channel, row and column. Empty where unknown."""
        values = pixels.get("pixel_values", torch.empty(0))
        return list(values.flatten(0, -4)) if values.ndim > 3 and values.shape[-3] == 3 else []

    def tokens_outside_text(self, config: PreTrainedConfig) -> int:
        """The states of one image that the model attends to without their being in the row."""
        return 0

    def why_no_features(self, processor: Any) -> str | None:
        # Without its token types, a model takes another mask or other positions. In 16 bits, that can pass for noise.
        own = set(processor.model_input_names) - {*processor.tokenizer.model_input_names, self.token_types}
        unknown = {name for name in own if name.endswith("token_type_ids")}
        return f"it is not known how the model uses {min(unknown)}" if unknown else None

    def encode_image(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        embeds = model.get_image_features(**pixels, return_dict=True).pooler_output
        return {"batched": embeds} if isinstance(embeds, Tensor) else {"embeds": torch.cat(list(embeds))}

    def encode_images(self, model: PreTrainedModel, images: Sequence[Pixels]) -> list[Features]:
        """In one pass of the tower. The images' tensors differ in their first axis at most."""
        embeds = model.get_image_features(**joined(images), return_dict=True).pooler_output
        if isinstance(embeds, Tensor):
            tiles = [image["pixel_values"].shape[:-3].numel() for image in images]
            return [{"batched": own} for own in embeds.split(tiles)]
        return [{"embeds": own} for own in embeds]

    def merged_inputs(
        self, model: PreTrainedModel, input_ids: Tensor, places: Tensor, images: Sequence[Features]
    ) -> dict[str, Any]:
        """In place of `input_ids` and `feature_inputs`, with which the model would wait for the device to count tokens.

        `input_ids` is one sequence, and `places` are those of its image tokens.
        """
        features = torch.cat([image["embeds" if "embeds" in image else "batched"].flatten(0, -2) for image in images])
        # The image token may lie outside the vocabulary.
        embeds = model.get_input_embeddings()(input_ids.index_fill(1, places, 0))
        merged = embeds.index_copy(1, places.to(embeds.device), features[None].to(embeds))
        return {"inputs_embeds": merged, **self._token_type_inputs(model, input_ids)}

    def feature_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> dict[str, Any]:
        """The arguments that go with `image_output`. `images` is not empty, and in the order of `input_ids`."""
        # Any pixels will do: they only make the model ask for its image features.
        return {"pixel_values": input_ids.new_zeros(1), **self._token_type_inputs(model, input_ids)}

    def image_output(self, images: Sequence[Features]) -> Any:
        """What `get_image_features` would return for these images. None where `feature_inputs` holds them."""
        if "batched" in images[0]:
            return BaseModelOutputWithPooling(pooler_output=torch.cat([image["batched"] for image in images]))
        return BaseModelOutputWithPooling(pooler_output=[image["embeds"] for image in images])

    def _token_type_inputs(self, model: PreTrainedModel, input_ids: Tensor) -> dict[str, Tensor]:
        return {self.token_types: (input_ids == model.config.image_token_id).long()} if self.token_types else {}

    def positions(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Tensor:
        """The `position_ids` of one row, given as a batch of one on the CPU. Tokens are on the last axis."""
        return torch.arange(input_ids.shape[1])[None]

    def sees_whole_image(self, config: PreTrainedConfig, sliding: bool) -> bool:
        """Whether an image's tokens attend to each other both ways, in a sliding or in a full layer."""
        return False

    def why_no_packing(self, config: PreTrainedConfig) -> str | None:
        return why_mask_is_unknown(config.get_text_config())

    def final_states(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
        """What the model gives to its head."""
        return model.base_model(**inputs, use_cache=False).last_hidden_state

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

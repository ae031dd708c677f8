"""Defines `Family`, which tells the rest of the package how one kind of model treats images, positions and logits."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from vlm_finetune.config.model import USUAL_IMAGE_TOKENS
from vlm_finetune.models.families.masks import why_mask_is_unknown
from vlm_finetune.models.families.own_methods import features_of, output_of, parameters_of, unexplained_token_types
from vlm_finetune.models.families.video import VideoFormat

Pixels = dict[str, Tensor]
"""The tensors that the processor makes for one image, by name, such as `pixel_values`."""

Features = dict[str, Tensor]
"""The tensors that the vision tower and the connector compute for one image. Integer tensors stay on the CPU.

Their names record how the model laid out its output, which differs by family and by version of transformers.
`embeds` is (image tokens, hidden size), and `batched` is (tiles, tokens of a tile, hidden size). The tensors from which
the model computes positions are kept too.
"""
_M_ROPE_TYPES = "mm_token_type_ids"


def joined(images: Sequence[Pixels]) -> Pixels:
    """Concatenate several images' tensors along their first axis, name by name."""
    return {name: torch.cat([image[name] for image in images]) for name in images[0]}


class Family:
    """Describes what is special about one kind of model. The defaults follow the conventions of transformers.

    To support a model of your own, write a subclass and pass it, or an instance, as `model.family`. It replaces the
    built-in family of that model. A family must not change its own attributes after it is made.

    These members are public, and keep their meaning in later versions:

    - `apply_image_budget` makes the processor obey `--max-image-tokens`.
    - `default_budget` is the budget of a run that names none.
    - `page_scale` sets the resolution at which PDF pages are drawn.
    - `least_width` and `most_elongated` give the limits of the images that the model takes.
    - `config_changes` overrides values of the model's config when the weights are loaded.
    - `chat_template` is for a model that is published without one.
    - `tower_targets` names the layers of the vision tower that `--train-vision` adapts.
    - `box_convention` names the format of bounding boxes.
    - `mixes_image_and_text_rows` allows rows with different numbers of images in one padded batch.

    The other members may change between versions. Many of them serve only the fast path, and the start-up comparison
    switches off whatever then disagrees with the stock forward pass. It cannot check the public members.
    """

    default_budget = USUAL_IMAGE_TOKENS
    """The most tokens of one image, unless `--max-image-tokens` is given."""
    mixes_image_and_text_rows = False
    """Whether the rows of one padded batch may differ in their number of images."""
    generates_from_features = True
    """Whether stock `generate` can take stored image features in place of pixels."""
    only_embeds_images = False
    """Whether all that the model does with an image's features is to put them in place of its tokens' embeddings."""
    batches_images = False
    """Whether `encode_images` is known to work."""
    host_inputs: tuple[str, ...] = ()
    """The names of an image's tensors that `encode_image` takes on the CPU, so that it need not wait for a GPU."""
    token_types: str | None = None
    """The name of the input that marks image tokens, for a model whose mask or positions depend on it."""
    video: VideoFormat | None = None
    """How the model's video processor takes a clip. With None, a clip's frames are shown as images."""
    tower_targets: tuple[str, ...] = ()
    """Globs for the tower's attention projections, where they are not called `*_proj`."""
    box_convention = "plain"
    """The format in which the model writes bounding boxes: a key of `data.encoding.box_format.CONVENTIONS`."""
    shrinks_several_images = False
    """Whether the processor gives an image fewer tokens in a row that has others."""
    has_prefix = False
    """Whether all tokens before the answer attend to each other in both directions, as in a prefix language model."""
    chat_template: str | None = None
    """A Jinja chat template, which is used if the model is published without one."""

    def apply_image_budget(self, processor: Any, max_tokens: int) -> None:
        """Change the processor so that an image takes at most `max_tokens` tokens, or as few as it can.

        This is called once, after the processor is loaded. The default leaves the processor as it is.
        """

    def pad_as_in_training(self, processor: Any) -> None:
        """Make the processor pad images, if the model was trained on padded ones and is published to crop them."""

    def tile_grids(self, processor: Any, max_tokens: int) -> list[list[int]]:
        """Return the `ImageFitting.canvases` of a processor whose `longest_edge` is to be chosen for each image.

        This is called before `apply_image_budget`. With an empty list, the processor's distortion is measured.
        """
        return []

    def config_changes(self, processor: Any, config: PreTrainedConfig) -> dict[str, Any]:
        """Return the config values that `from_pretrained` must override, so that the model fits this processor."""
        return {}

    def least_width(self, processor: Any, height: int) -> int:
        """Return the smallest width, in pixels, that the model takes for an image of this height."""
        return 0

    def most_elongated(self, processor: Any) -> int | None:
        """Return the largest ratio of an image's sides that the processor takes within its budget, or None."""
        return None

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        """Return the factor by which to enlarge a PDF page of this size, so that it fills the image budget."""
        return 2048 / max(width, height)

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        """Return a key that is equal for all image sizes that give the same tokens, so that these can be cached."""
        return width, height

    def visible_size(self, processor: Any, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the centred area that the model sees of an image, in the image's pixels.

        The area is smaller than the image if the processor crops, and larger if it pads.
        """
        return width, height

    def box_frame(self, processor: Any, width: int, height: int) -> tuple[int, int] | None:
        """Return the width and height of the resized image, if the model writes boxes in its pixels.

        Return None if the model's coordinates are relative to the image's size.
        """
        return None

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        """Turn an image's processed pixels back into pictures of shape (3, height, width), for `check` to show.

        `size` is the original image's width and height. The list is empty if the layout of the pixels is unknown.
        """
        values = pixels.get("pixel_values", torch.empty(0))
        return list(values.flatten(0, -4)) if values.ndim > 3 and values.shape[-3] == 3 else []

    def tokens_outside_text(self, config: PreTrainedConfig) -> int:
        """Return how many states of one image the model reads through cross-attention, outside the row's tokens."""
        return 0

    def why_no_features(self, processor: Any, config: PreTrainedConfig) -> str | None:
        """Return why the model cannot be given image features in place of pixels, or None if it can."""
        # Without its token types, a model may take another mask. In 16 bits, that can pass for noise.
        other_inputs = set(processor.model_input_names) - {*processor.tokenizer.model_input_names, self.token_types}
        unknown = unexplained_token_types(config, {name for name in other_inputs if name.endswith("token_type_ids")})
        return f"it is not known how the model uses {min(unknown)}" if unknown else None

    def encode_image(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        """Run one image through the vision tower and the connector."""
        output = model.base_model.get_image_features(**pixels, return_dict=True)
        return features_of(output) | {name: pixels[name].cpu() for name in _rope_parameters(model) & pixels.keys()}

    def encode_images(self, model: PreTrainedModel, images: Sequence[Pixels]) -> list[Features]:
        """Encode several images in one pass of the tower. Their tensors may differ only in the first axis."""
        embeds = model.get_image_features(**joined(images), return_dict=True).pooler_output
        if isinstance(embeds, Tensor):
            tiles = [image["pixel_values"].shape[:-3].numel() for image in images]
            return [{"batched": image_embeds} for image_embeds in embeds.split(tiles)]
        return [{"embeds": image_embeds} for image_embeds in embeds]

    def merged_inputs(
        self, model: PreTrainedModel, input_ids: Tensor, image_positions: Tensor, images: Sequence[Features]
    ) -> dict[str, Any]:
        """Return model inputs in which the image features already stand among the text's embeddings.

        They replace `input_ids` and `feature_inputs`, with which the model would wait for the GPU to count image
        tokens. `input_ids` is (1, tokens), and `image_positions` has the index of each image token in it.
        """
        features = torch.cat([image["embeds" if "embeds" in image else "batched"].flatten(0, -2) for image in images])
        # The image token may lie outside the vocabulary.
        embeds = model.get_input_embeddings()(input_ids.index_fill(1, image_positions, 0))
        merged = embeds.index_copy(1, image_positions.to(embeds.device), features[None].to(embeds))
        return {"inputs_embeds": merged, **self._token_type_inputs(model, input_ids)}

    def feature_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> dict[str, Any]:
        """Return the inputs that the model needs beside `input_ids`, when it gets its features from `image_output`.

        `images` is not empty, and is in the order in which the images stand in `input_ids`.
        """
        # Any pixels will do: they only make the model ask for its image features.
        return {"pixel_values": input_ids.new_zeros(1), **self._position_inputs(model, input_ids, images)}

    def image_output(self, images: Sequence[Features]) -> Any:
        """Return what the model's `get_image_features` would return for these images.

        Return None if `feature_inputs` passes the features to the model directly.
        """
        return output_of(images)

    def _token_type_inputs(self, model: PreTrainedModel, input_ids: Tensor) -> dict[str, Tensor]:
        """Return the input that is 1 at image tokens and 0 elsewhere, if the model takes one."""
        name = _M_ROPE_TYPES if _M_ROPE_TYPES in _rope_parameters(model) else self.token_types
        return {name: (input_ids == model.config.image_token_id).long()} if name else {}

    def _position_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Pixels:
        """Return the token types and the images' grids, from which a model computes its mask or its positions."""
        names = _rope_parameters(model) & images[0].keys() if images else ()
        grids = {name: torch.cat([image[name] for image in images]).to(input_ids.device) for name in names}
        return self._token_type_inputs(model, input_ids) | grids

    def positions(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Tensor:
        """Return the `position_ids` of one row, of shape (..., 1, tokens). `input_ids` is (1, tokens), on the CPU.

        A model whose positions have several axes (M-RoPE) computes them itself.
        """
        if not _rope_parameters(model):
            return torch.arange(input_ids.shape[1])[None]
        inputs = self._position_inputs(model, input_ids, images)
        return model.base_model.get_rope_index(input_ids, **inputs, attention_mask=torch.ones_like(input_ids))[0].long()

    def sees_whole_image(self, config: PreTrainedConfig, sliding: bool) -> bool:
        """Return whether an image's tokens attend to each other in both directions.

        `sliding` says whether the question is about a layer with a sliding window or one with full attention.
        """
        return False

    def why_no_packing(self, config: PreTrainedConfig) -> str | None:
        """Return why several rows cannot be packed into one sequence for this model, or None if they can."""
        return why_mask_is_unknown(config.get_text_config())

    def final_states(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
        """Run the model without its head, and return the last hidden states: (batch, tokens, hidden size)."""
        return model.base_model(**inputs, use_cache=False).last_hidden_state

    def finish_logits(self, config: PreTrainedConfig, logits: Tensor) -> Tensor:
        """Apply the scaling and the soft cap that the model applies to its head's output: (..., vocabulary)."""
        text = config.get_text_config()
        if getattr(text, "logit_scale", None):
            logits = logits * text.logit_scale
        if getattr(text, "logits_scaling", None):
            logits = logits / text.logits_scaling
        cap = getattr(text, "final_logit_softcapping", None)
        if cap:
            logits = torch.tanh(logits / cap) * cap
        return logits

    def saved_name(self, name: str) -> str:
        """Return the name under which a LoRA weight must be saved, so that PEFT loads it back."""
        return name

    def mend(self, model: PreTrainedModel) -> None:
        """Correct a fault in transformers' code. Only this loaded model changes, and not its class."""

    def overflows_fp16(self, model: PreTrainedModel) -> list[nn.Module]:
        """Return the modules whose values can be too large for fp16. In an fp16 run, they compute in fp32."""
        return []

    def image_only_layers(self, model: PreTrainedModel) -> list[nn.Module]:
        """Return the layers of the language model that a batch without images skips. They are never sharded."""
        return []


def _rope_parameters(model: PreTrainedModel) -> frozenset[str]:
    """Return the names of what the model computes its M-RoPE positions from. The set is empty for other models."""
    model_class: Any = type(model.base_model)
    return parameters_of(model_class, "get_rope_index")

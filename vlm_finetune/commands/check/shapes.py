"""Reads the sizes of a model's parts from its outline, which is the model on the meta device, without weights."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vlm_finetune.config import Settings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.row import MediaFile, VideoFile
from vlm_finetune.engine.kernels.fused_layers import fused_layer_forwards
from vlm_finetune.models.anatomy import (
    expert_weights,
    language_head,
    language_layers,
    language_modules,
    patch_layer,
    used_blocks,
    vision_tower,
)
from vlm_finetune.models.loading import trains_vision, unwrap
from vlm_finetune.models.vision_cut import find_cut


@dataclass(frozen=True)
class Stack:
    """Contains the sizes of all linear layers of the language model, or of the vision tower."""

    weights: int
    """The number of weights that one token is multiplied by. Of a layer's experts, only the chosen ones count."""
    values: int
    """The number of inputs and outputs of these layers for one token. The backward pass keeps about this many."""
    layers: int
    is_trained: bool
    """Whether the layers' own weights are trained, and not only an adapter."""

    @classmethod
    def of(cls, modules: set[nn.Module], model: PreTrainedModel) -> "Stack":
        """Add up the linear layers among `modules`, which are parts of `model`. LoRA's layers do not count."""
        weights = [
            module.weight
            for name, module in model.named_modules()
            if module in modules and isinstance(module, nn.Linear | Conv1D) and "lora_" not in name
        ]
        layers = max((len(module) for module in modules if isinstance(module, nn.ModuleList)), default=1)
        owned = {weight for module in modules for weight in module.parameters(recurse=False)}
        text = model.config.get_text_config()
        chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
        weights += [experts[0] for experts in expert_weights(model) if experts in owned] * chosen
        values = sum(sum(weight.shape) for weight in weights)
        return cls(sum(map(torch.numel, weights)), values, layers, any(weight.requires_grad for weight in weights))


def count_parameters(outline: nn.Module) -> tuple[int, int]:
    """Return the number of all parameters, and the number of trained parameters."""
    parameters, base = list(outline.parameters()), unwrap(outline)
    # T5's config ties the head whatever the checkpoint says. A T5 that does not scale its output has its own head.
    head = language_head(base).weight
    if not getattr(base.config, "scale_decoder_outputs", True) and head is base.get_input_embeddings().weight:
        parameters.append(head)
    return sum(map(torch.numel, parameters)), sum(weight.numel() for weight in parameters if weight.requires_grad)


class Shapes:
    """Contains the sizes of a model's language side and vision side, for estimates of memory and arithmetic."""

    def __init__(self, outline: nn.Module, encoder: RowEncoder, settings: Settings) -> None:
        self.outline, self._encoder, base = outline, encoder, unwrap(outline)
        self._tower = vision_tower(base) if encoder.spec.reads_images else None
        self.head, self.width = language_head(base), base.get_input_embeddings().weight.shape[1]
        self.language = Stack.of(language_modules(base) - {self.head}, base)
        self.vision = Stack.of(set(self._tower.modules()) if self._tower else set(), base)
        self.base, self.family = base, encoder.spec.family
        self.image_only_layers = len(self.family.image_only_layers(base))
        """The number of language layers that attend to an image's states, which are not among the row's tokens."""
        self.has_fused_layers = bool(fused_layer_forwards(language_layers(base))) and not settings.lora.dropout
        self.trains_vision, self.cut = trains_vision(base), find_cut(base, settings)
        self.trains_whole_tower = self.trains_vision and self.cut is None
        self.backward_share = float(self.trains_vision)
        """The share of the tower's blocks that the backward pass goes through."""
        if self.cut:
            self.backward_share = len(self.cut.tail_blocks) / len(used_blocks(base))
        self._patch_layer = patch_layer(base) if self._tower else None
        self.vocabulary = encoder.spec.vocabulary_size
        self._by_size: dict[Any, tuple[int, int]] = {}

    def patches(self, image: MediaFile) -> int:
        """Return the number of patches that the vision tower computes for this image."""
        return self.measure(image)[0]

    def measure(self, image: MediaFile) -> tuple[int, int]:
        """Return the image's number of patches, and the number of values that the feature store keeps of it."""
        spec, images = self._encoder.spec, self._encoder.image_tokens
        assert images is not None, "a row with an image has passed the encoder"
        expansion, videos = self._encoder.expansion(image), self._encoder.video_tokens
        key = (image.width, image.height, len(image.times)) if isinstance(image, VideoFile) else expansion
        if key not in self._by_size:
            blank = Image.new("RGB", (image.width, image.height), "white")
            if videos and isinstance(image, VideoFile):
                pixels = videos.pixels(image, [blank] * len(image.times), torch.float32)
            else:
                pixels = images.pixels(blank, torch.float32)
            ids = spec.tokenizer(expansion, add_special_tokens=False, verbose=False)["input_ids"]
            tokens = spec.family.tokens_outside_text(spec.config) or ids.count(spec.image_token_id)
            # Qwen3-VL also keeps the output of some of the tower's inner layers.
            copies = 1 + len(getattr(getattr(spec.config, "vision_config", None), "deepstack_visual_indexes", ()))
            patches, values = tokens, tokens * self.width * copies
            if self._patch_layer is not None:
                tower_width, patch_values = self._patch_layer.weight.flatten(1).shape
                patches = max(map(torch.numel, pixels.values())) // patch_values
                values = patches * tower_width * len(self.cut.stored) if self.cut else values
            self._by_size[key] = patches, values
        return self._by_size[key]

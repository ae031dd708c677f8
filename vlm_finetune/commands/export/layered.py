"""Defines `LayeredModel`, with which an export has only one layer's weights in memory at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.engine.overrides import overridden
from vlm_finetune.models.anatomy import language_head, language_layers, layer_parameters, tower_blocks
from vlm_finetune.models.loading import unwrap
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.models.unread import UnreadWeights, load_unread


class LayeredModel:
    """Represents a model in fp32 on the CPU, whose layers are read from their files each time that they are used.

    The layers are those of the language model and of the vision tower. All other weights are in memory.
    """

    def __init__(self, model: nn.Module, unread: UnreadWeights) -> None:
        self.model, self._unread = model, unread
        base = unwrap(model)
        self.layers = [*language_layers(base), *tower_blocks(base)]
        unread.read(set(model.parameters()) - layer_parameters(base))
        self._to_merge: dict[nn.Module, list[BaseTunerLayer]] = {}

    @classmethod
    def load(cls, spec: ModelSpec, settings: ModelSettings) -> Self:
        """Open a model that has no adapter."""
        return cls(*load_unread(spec, settings, torch.float32))

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        """Provide the model for forward passes, in which each layer has its weights only while it runs."""
        with overridden({layer: partial(self._run, layer, layer.forward) for layer in self.layers}):
            yield self.model.eval()

    def _run(self, layer: nn.Module, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        with self.reading(layer):
            return forward(*arguments, **keywords)

    @contextmanager
    def reading(self, module: nn.Module) -> Iterator[None]:
        """Give the module its weights inside the block. After `merge`, a layer's weights include the adapter."""
        with self._unread.borrowed(module):
            for adapted in self._to_merge.pop(module, ()):
                adapted.merge(safe_merge=True)
            yield

    def merge(self) -> None:
        """Merge the adapter into the base model, which replaces `model`. Afterwards, read each layer only once.

        PEFT merges what is outside the layers now. Each layer's part is put off until the layer is read.
        """
        if not isinstance(self.model, PeftModel):
            return
        _untie_adapted_head(unwrap(self.model))
        for layer in self.layers:
            self._to_merge[layer] = [module for module in layer.modules() if isinstance(module, BaseTunerLayer)]
        put_off = {module: lambda *_, **__: None for modules in self._to_merge.values() for module in modules}
        with overridden(put_off, "merge"):
            self.model = self.model.merge_and_unload(safe_merge=True)
        merged: Any = self.model
        if language_head(merged).weight is not merged.get_input_embeddings().weight:
            for config in (merged.config, merged.config.get_text_config()):
                if getattr(config, "tie_word_embeddings", False):
                    config.tie_word_embeddings = False


def _untie_adapted_head(model: PreTrainedModel) -> None:
    """Give the head a weight of its own, if LoRA adapts it or the embeddings. A merge into one would change both."""
    ends: tuple[Any, Any] = model.get_input_embeddings(), language_head(model)
    if any(isinstance(module, LoraLayer) for module in ends):
        embeddings, head = (module.get_base_layer() if isinstance(module, LoraLayer) else module for module in ends)
        if head.weight is embeddings.weight:
            head.weight = nn.Parameter(embeddings.weight.detach().clone(), requires_grad=False)

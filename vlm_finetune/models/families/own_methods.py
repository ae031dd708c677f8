"""Reads what a model's own methods take and return, so that a model needs no code here to get the fast path.

The start-up comparison checks the result against the stock forward pass.
"""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

Tensors = dict[str, Tensor]


@cache
def parameters_of(model_class: Any, method: str) -> frozenset[str]:
    """Return the names of a method's parameters. The set is empty if the class lacks the method."""
    function = getattr(model_class, method, None)
    return frozenset(inspect.signature(function).parameters) if function else frozenset()


def unexplained_token_types(config: PreTrainedConfig, names: set[str]) -> set[str]:
    """Return those of a processor's token types that the model may use for anything other than its positions."""
    classes = [mapping.get(type(config), None) for mapping in (MODEL_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)]
    if not any(classes):  # the model brings its own code
        return names
    taken = {name for model_class in classes for name in parameters_of(model_class, "forward")}
    return names & taken - parameters_of(classes[0], "get_rope_index")


def features_of(output: Any, number: int | None = None) -> Tensors:
    """Return the features in an output of `get_image_features`: all of them, or those of the image with this index.

    With DeepStack, the tower also gives features for the first language layers. All are then stacked, to the shape
    (1 + DeepStack layers, tokens, hidden size).
    """
    embeds, layers = output.pooler_output, getattr(output, "deepstack_features", None)
    if isinstance(embeds, Tensor):
        return {"batched": embeds}

    def wanted(by_image: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(by_image)) if number is None else by_image[number]

    if not layers:
        return {"embeds": wanted(embeds)}
    # Some models give a layer's features as one tensor, and others as one for each image.
    is_batched = isinstance(layers[0], Tensor)
    if is_batched:
        layers = [layer.split(list(map(len, embeds))) for layer in layers]
    return {"batched_layers" if is_batched else "layers": torch.stack(list(map(wanted, [embeds, *layers])))}


def output_of(images: Sequence[Tensors]) -> BaseModelOutputWithPooling:
    """Return what `get_image_features` would return for these results of `features_of`."""
    if "batched" in images[0]:
        return BaseModelOutputWithPooling(pooler_output=torch.cat([image["batched"] for image in images]))
    if "embeds" in images[0]:
        return BaseModelOutputWithPooling(pooler_output=[image["embeds"] for image in images])
    from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

    name = "layers" if "layers" in images[0] else "batched_layers"
    embeds, *layers = zip(*(image[name] for image in images), strict=True)
    deepstack = layers if name == "layers" else [torch.cat(layer) for layer in layers]
    return BaseModelOutputWithDeepstackFeatures(pooler_output=embeds, deepstack_features=deepstack)

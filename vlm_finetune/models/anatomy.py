"""Finds the parts of a model, whatever its family calls them."""

from torch import nn
from transformers import PreTrainedModel


def language_modules(model: PreTrainedModel) -> set[nn.Module]:
    """Return every module of the language model, including its head. For a text model, that is all modules."""
    if model.get_encoder(modality="image") is model and not hasattr(model.config, "vision_config"):
        return set(model.modules())
    return {*model.get_decoder().modules(), *language_head(model).modules()}


def language_head(model: PreTrainedModel) -> nn.Module:
    """Return the layer that turns hidden states into logits.

    Some vision models contain a whole causal model, and only that inner model knows the head.
    """
    head: nn.Module = model.get_output_embeddings() or model.get_decoder().get_output_embeddings()
    return head


def vision_parameters(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the parameters outside the language model, by name. They belong to the vision tower and the connector."""
    language = {parameter for module in language_modules(model) for parameter in module.parameters(recurse=False)}
    return {name: parameter for name, parameter in model.named_parameters() if parameter not in language}


def vision_tower(model: PreTrainedModel) -> nn.Module | None:
    """Return the image encoder, or None if the model has none."""
    tower = model.get_encoder(modality="image")
    return None if tower is model else tower


def tower_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the vision tower's transformer blocks, taken to be its longest `ModuleList`. The list may be empty."""
    tower = vision_tower(model)
    if tower is None:
        return []
    stacks = [list(module) for module in tower.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=len, default=[])


def language_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the transformer blocks of the language model."""
    language = language_modules(model)
    layers: list[nn.Module] = []
    inside_a_layer: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and module in language and module not in inside_a_layer:
            layers.extend(module)
            inside_a_layer.update(module.modules())
    return layers

"""Finds the parts of a model, whatever its family calls them."""

import re
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.utils.errors import UserError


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


def tower_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Return all of the vision tower's transformer blocks, in order. Mllama has them in two stacks."""
    tower, kinds = vision_tower(model), {type(layer) for layer in tower_layers(model)}
    return [module for module in tower.modules() if type(module) in kinds] if tower else []


def output_blocks(model: PreTrainedModel) -> list[int]:
    """Return the numbers of the tower's blocks whose output goes into an image's features, in rising order.

    Most models read the last block alone. LLaVA reads the one before it, and Qwen3-VL and Mllama some inner ones too.
    """
    count, vision = len(tower_blocks(model)), getattr(model.config, "vision_config", None)
    chosen = getattr(model.config, "vision_feature_layer", getattr(model.config, "vision_feature_layers", None))
    states = [-1] if chosen is None else [chosen] if isinstance(chosen, int) else chosen
    last = [state % (count + 1) - 1 for state in states]  # hidden state 0 is the input of the first block
    inner = getattr(vision, "deepstack_visual_indexes", getattr(vision, "intermediate_layers_indices", None)) or ()
    return sorted({number for number in (*last, *inner) if 0 <= number < count})


def used_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Return the tower's blocks without those at its end that have no effect on an image's features."""
    return tower_blocks(model)[: max(output_blocks(model), default=-1) + 1]


def last_blocks(model: PreTrainedModel, count: int) -> list[nn.Module]:
    """Return the blocks that `--train-vision-layers` trains. Raise `UserError` if the tower has too few."""
    blocks = used_blocks(model) if count else []
    if count > len(blocks):
        raise UserError(f"--train-vision-layers is {count}, but this model's vision tower uses only {len(blocks)}.")
    return blocks[len(blocks) - count :]


def patch_layer(model: PreTrainedModel) -> nn.Conv2d | nn.Conv3d | nn.Linear | None:
    """Return the tower's first layer, which turns each patch of pixels into a vector, or None if there is none."""
    tower = vision_tower(model)
    modules = tower.modules() if tower else ()
    return next((module for module in modules if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Linear)), None)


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


def layer_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the parameters inside the transformer blocks of the language model and of the vision tower."""
    return {parameter for layer in (*language_layers(model), *tower_blocks(model)) for parameter in layer.parameters()}


def expert_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights of a mixture's experts. transformers stacks a layer's experts in tensors with three axes."""
    return [weight for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]


def connector_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the modules between the vision tower and the language model.

    Some models, such as Qwen, keep these modules inside their tower.
    """
    tower = vision_tower(model)
    if tower is None:
        return []
    language = language_modules(model)

    def search(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            inside = set(child.modules())
            if child in language or is_audio(name) or next(child.parameters(), None) is None:
                continue
            if parent is tower and not re.search("merger|connector", name):
                continue
            if tower in inside or inside & language or isinstance(child, nn.ModuleList):
                yield from search(child, f"{prefix}{name}.")
            else:
                yield prefix + name

    return list(search(model, ""))


def is_audio(name: str) -> bool:
    """Return whether this name belongs to a model's audio side. No row uses that side, so it is never trained."""
    return "audio" in name

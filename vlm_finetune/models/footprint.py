"""Counts the bytes of a model's weights from its outline, and says which of them sharding leaves whole."""

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.anatomy import language_head, language_modules, vision_parameters
from vlm_finetune.models.families import Family

_FP32 = 4
_BLOCK, _NESTED_BLOCK = 64, 256
"""How many 4-bit weights share a scale, and how many quantised scales share one."""


def weight_bytes(base: PreTrainedModel, settings: ModelSettings, itemsize: int) -> dict[nn.Parameter, float]:
    """Return the bytes of each weight once it is loaded, without the scales of quantised ones.

    `base` is the unquantised outline. Its frozen weights take `itemsize` bytes a value, and its trained ones fp32.
    """
    sizes: dict[nn.Parameter, float] = {
        weight: weight.numel() * (_FP32 if weight.requires_grad else itemsize) for weight in base.parameters()
    }
    quantised_itemsize = 1 if settings.use_8bit else 0.5
    return sizes | {weight: weight.numel() * quantised_itemsize for weight in _quantised_weights(base, settings)}


def scale_bytes(base: PreTrainedModel, settings: ModelSettings) -> float:
    """Return the bytes of the scales of 4-bit weights. They are no parameters, so every rank has all of them."""
    blocks = sum(weight.numel() for weight in _quantised_weights(base, settings)) / _BLOCK if settings.use_4bit else 0
    return blocks * (1 + _FP32 / _NESTED_BLOCK if settings.nested_quant else _FP32)


def _quantised_weights(base: PreTrainedModel, settings: ModelSettings) -> set[nn.Parameter]:
    """Return the weights that the settings quantise: the language model's frozen linear layers, except its head."""
    if not settings.quantisation_flag:
        return set()
    body = language_modules(base) - set(language_head(base).modules())
    linears = [layer for layer in body if isinstance(layer, nn.Linear | Conv1D)]
    return {layer.get_parameter("weight") for layer in linears if not layer.weight.requires_grad}


def image_only_parameters(base: PreTrainedModel, family: Family) -> set[nn.Parameter]:
    """Return the parameters that a pass uses only if it has an image, such as those of the vision tower."""
    layers = family.image_only_layers(base)
    return {*vision_parameters(base).values(), *(parameter for layer in layers for parameter in layer.parameters())}


def replicated_parameters(base: PreTrainedModel, family: Family, is_full: bool) -> set[nn.Parameter]:
    """Return the parameters that FSDP2 keeps whole on each rank.

    Under `--full` these are the frozen ones. Otherwise they are the adapter, and all that only images reach. In this
    way, no rank skips a collective because its rows have no image.
    """
    scalars = {parameter for parameter in base.parameters() if parameter.ndim == 0}
    trained = {parameter for parameter in base.parameters() if parameter.requires_grad}
    return scalars | (set(base.parameters()) - trained if is_full else trained | image_only_parameters(base, family))

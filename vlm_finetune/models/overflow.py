"""Makes the few modules whose values are too large for fp16 compute in fp32. Their weights keep their dtype."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.models.families import Family


def guard_against_overflow(model: PreTrainedModel, family: Family) -> None:
    """Change the modules that the family names, so that they return fp32 where they would compute in fp16.

    Their output makes the residual stream fp32 too, up to the next linear layer.
    """
    for module in family.overflows_fp16(model):
        module.forward = partial(_without_fp16, module)
        for layer in module.modules():
            if type(layer) is nn.Linear:
                vars(layer)["forward"] = partial(_linear_in_dtype_of_input, layer)


def _without_fp16(module: nn.Module, states: Tensor) -> Any:
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
    if dtype != torch.float16:
        return type(module).forward(module, states)
    with torch.autocast(device, enabled=False):
        return type(module).forward(module, states.float())


def _linear_in_dtype_of_input(layer: nn.Linear, states: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(states.dtype)
    return nn.functional.linear(states, layer.weight.to(states.dtype), bias)

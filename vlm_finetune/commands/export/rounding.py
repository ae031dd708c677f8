"""Measures how much of an adapter is lost when the merged weights are rounded to 16 bits."""

import torch
from peft.tuners import lora
from torch import nn

MOST_LOST = 0.01
"""By default, an export is written in 16 bits only if that loses no more than this share of the adapter."""


@torch.no_grad()
def share_lost(model: nn.Module, dtype: torch.dtype) -> float:
    """Return the share of the adapter's change to the weights that merging into `dtype` would round away.

    A weight does not move at all if its change is under half the distance to the next number of that type. So a small
    adapter shrinks towards the base model, while a large one only gains unbiased noise. This measures the shrinking:
    it projects the change that survives onto the whole change. `model` is in fp32, and is not yet merged.
    """
    surviving = whole = 0.0
    for layer in model.modules():
        if isinstance(layer, lora.Linear):
            weight = layer.get_base_layer().weight
            change = layer.get_delta_weight(layer.active_adapters[0])
            rounded_change = (weight + change).to(dtype).float() - weight.to(dtype).float()
            surviving += (rounded_change * change).sum().item()
            whole += change.square().sum().item()
    return max(1 - surviving / whole, 0.0) if whole else 0.0

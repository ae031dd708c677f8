"""The kinds of frozen layer whose product `fused_lora` can compute itself, and how it reads their weights."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def has_readable_weight(layer: Any) -> bool:
    """Return whether this is one of PEFT's LoRA layers around a frozen layer that `weight_matrix` can read."""
    if type(layer) is lora.Linear:
        return type(layer.base_layer) in (nn.Linear, Conv1D)
    # PEFT defines this class only where bitsandbytes is installed. In fp32, the kernel of bitsandbytes loses nothing.
    is_qlora = isinstance(layer, lora.LoraLayer) and type(layer) is getattr(lora, "Linear4bit", None)
    return is_qlora and layer.base_layer.compute_dtype in (torch.bfloat16, torch.float16)


def is_4bit(base: nn.Module) -> bool:
    return hasattr(base, "quant_state")


def weight_matrix(base: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `weight`, which belongs to the layer `base`, as a matrix of (outputs, inputs) in `dtype`."""
    if is_4bit(base):
        from bitsandbytes.functional import dequantize_4bit

        # A weight that FSDP2 has gathered has lost its scales, so bitsandbytes keeps them on the layer too.
        scales = getattr(weight, "quant_state", None) or base.quant_state
        weight = dequantize_4bit(weight.data, scales)
    elif isinstance(base, Conv1D):
        weight = weight.T
    return weight.to(dtype)

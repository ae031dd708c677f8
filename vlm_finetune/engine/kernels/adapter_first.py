"""Implements `adapter_first`, which adds the frozen product to the adapter's output, and still calls every module.

The order of the sum is that of `fused_lora`, which explains why it matters. ZeRO-3 cannot use `fused_lora`, since it
gathers a weight only while the module that owns the weight is running.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_finetune.engine.kernels.fused_lora import is_plain_lora, weight_matrix
from vlm_finetune.engine.overrides import Forwards


def adapter_first_forwards(modules: Iterable[Any]) -> Forwards:
    """Return new forward functions for each plain LoRA layer among `modules`, and for the frozen layer inside it."""
    forwards: dict[nn.Module, Any] = {}
    for layer in filter(is_plain_lora, modules):
        forwards[layer] = partial(_lora_forward, layer, layer.active_adapters[0])
        forwards[layer.base_layer] = partial(_frozen_forward, layer.base_layer)
    return forwards


def _lora_forward(layer: Any, name: str, states: Tensor) -> Any:
    """Compute the adapter's output, and pass it to the frozen layer, which adds its own product."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, states)
    down, up = layer.lora_A[name], layer.lora_B[name]
    low_rank = down(layer.lora_dropout[name](states.to(down.weight.dtype)))
    return layer.base_layer(states, up(low_rank * layer.scaling[name]))


def _frozen_forward(base: Any, states: Tensor, adapter_output: Tensor | None = None) -> Any:
    """Return the frozen layer's output plus `adapter_output`, rounded once. The result is (..., outputs)."""
    if adapter_output is None:
        return type(base).forward(base, states)
    dtype = base.weight.dtype
    output = _AddedProduct.apply(adapter_output.flatten(0, -2).to(dtype), states.flatten(0, -2).to(dtype), base)
    return (output if base.bias is None else output + base.bias).view_as(adapter_output)


class _AddedProduct(torch.autograd.Function):
    """Computes `adapter_output + rows @ W.T` for a frozen layer's weight W, where `rows` is (tokens, inputs).

    Autograd's own `addmm` would keep the gathered weight in memory until the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, adapter_output: Tensor, rows: Tensor, base: Any) -> Tensor:
        ctx.base = base
        return adapter_output.clone().addmm_(rows, weight_matrix(base, base.weight, rows.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return grad_output, None, None
        return grad_output, grad_output @ weight_matrix(ctx.base, ctx.base.weight, grad_output.dtype), None

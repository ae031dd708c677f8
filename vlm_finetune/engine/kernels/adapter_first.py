"""Adds a frozen layer's product to its adapter's output as `fused_lora` does, but still calls every module.

ZeRO-3 needs that, since it gathers a weight only while the module that owns it is running.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_finetune.engine.kernels.frozen_weights import weight_matrix
from vlm_finetune.engine.kernels.fused_lora import is_plain_lora
from vlm_finetune.engine.overrides import Forwards


def adapter_first_forwards(modules: Iterable[Any]) -> Forwards:
    forwards: dict[nn.Module, Any] = {}
    for layer in filter(is_plain_lora, modules):
        forwards[layer] = partial(_lora_forward, layer, layer.active_adapters[0])
        forwards[layer.base_layer] = partial(_frozen_forward, layer.base_layer)
    return forwards


def _lora_forward(layer: Any, name: str, states: Tensor) -> Any:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, states)
    down, up = layer.lora_A[name], layer.lora_B[name]
    narrow = down(layer.lora_dropout[name](states.to(down.weight.dtype)))
    return layer.base_layer(states, up(narrow * layer.scaling[name]))


def _frozen_forward(base: Any, states: Tensor, adapter_output: Tensor | None = None) -> Any:
    if adapter_output is None:
        return type(base).forward(base, states)
    dtype = base.weight.dtype
    output = _AddedProduct.apply(adapter_output.flatten(0, -2).to(dtype), states.flatten(0, -2).to(dtype), base)
    return (output if base.bias is None else output + base.bias).view_as(adapter_output)


class _AddedProduct(torch.autograd.Function):
    """`addmm` with a frozen layer's weight. Autograd's own would keep the gathered weight until the backward pass."""

    @staticmethod
    def forward(ctx: Any, adapter_output: Tensor, rows: Tensor, base: Any) -> Tensor:
        ctx.base = base
        return adapter_output.clone().addmm_(rows, weight_matrix(base, base.weight, rows.dtype).T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return upstream, None, None
        return upstream, upstream @ weight_matrix(ctx.base, ctx.base.weight, upstream.dtype), None

"""Products with frozen weights by oneDNN, for AMD CPUs with AVX-512. There, torch's default, MKL, is half as fast."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from vlm_finetune.engine.overrides import Forwards, is_stock

FEWEST_WEIGHTS = 2**16
FEWEST_MULTIPLICATIONS = 2**22
"""With fewer, the copies into oneDNN's tensors and back cost what it saves."""


@cache
def is_faster_here() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return (
        "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


def suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or any(parameter.requires_grad for parameter in layer.parameters()):
        return False
    return layer.weight.numel() >= FEWEST_WEIGHTS and is_faster_here()


def onednn_forwards(model: nn.Module) -> Forwards:
    return {layer: partial(_forward, layer) for layer in model.modules() if suits(layer) and is_stock(layer)}


def pays(layer: nn.Linear, rows: int) -> bool:
    """False too where the layer has its stock forward pass."""
    is_on = getattr(layer.forward, "func", None) is _forward
    return is_on and rows * layer.in_features * layer.out_features >= FEWEST_MULTIPLICATIONS


def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(rows.to_mkldnn(), weight, bias).to_dense()


def gradient(upstream: Tensor, weight: Tensor) -> Tensor:
    """Of `product`'s rows."""
    shape = len(upstream), weight.shape[1]
    return torch.ops.aten.mkldnn_linear_backward_input(shape, upstream.to_mkldnn(), weight).to_dense()


def _forward(layer: Any, states: Tensor) -> Tensor:
    if not pays(layer, states.shape[:-1].numel()):
        return nn.Linear.forward(layer, states)
    return _Linear.apply(states.reshape(-1, layer.in_features), layer.weight, layer.bias).view(*states.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    """Autograd's own would keep a copy of the rows, which only a trained weight needs."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return gradient(upstream, *ctx.saved_tensors), None, None

"""A frozen linear layer and its adapter as one operation, which adds in place where PEFT makes three copies."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from vlm_finetune.fast.overrides import Forwards, is_stock


def fused_lora_forwards(modules: Iterable[Any]) -> Forwards:
    return {module: partial(_forward, module, module.active_adapters[0]) for module in modules if _is_plain(module)}


def _is_plain(layer: Any) -> bool:
    """No quantisation, DoRA or other variant, and nothing trained but the two matrices."""
    if type(layer) is not lora.Linear or type(layer.base_layer) is not nn.Linear or layer.lora_variant:
        return False
    if len(names := layer.active_adapters) != 1 or names[0] not in layer.lora_A:
        return False
    frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    return frozen and layer.lora_B[names[0]].bias is None and is_stock(layer) and is_stock(layer.base_layer)


def _forward(layer: Any, name: str, states: Tensor) -> Any:
    base, down, device = layer.base_layer, layer.lora_A[name].weight, states.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else down.dtype
    if base.weight.dtype != dtype or layer.disable_adapters or layer.merged:
        return lora.Linear.forward(layer, states)
    rows, dropout = states.reshape(-1, states.shape[-1]).to(dtype), layer.lora_dropout[name]
    dropped = None if isinstance(dropout, nn.Identity) else dropout(rows)
    output = _LoraLinear.apply(
        rows, dropped, down, layer.lora_B[name].weight, base.weight, base.bias, layer.scaling[name]
    )
    return output.view(*states.shape[:-1], output.shape[-1])


class _LoraLinear(torch.autograd.Function):
    """`dropped` is the adapter's input, or None where that is `rows` too."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
    ) -> Tensor:
        adapted = rows if dropped is None else dropped
        down, up = down.to(rows.dtype), up.to(rows.dtype)
        narrow = linear(adapted, down).mul_(scale)
        ctx.save_for_backward(adapted, narrow, down, up, weight)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        return linear(rows, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        adapted, narrow, down, up, weight = ctx.saved_tensors
        of_narrow = (upstream @ up).mul_(ctx.scale)
        of_rows = of_dropped = None
        if ctx.needs_input_grad[0]:
            of_rows = upstream @ weight
            if ctx.has_dropout:
                of_dropped = of_narrow @ down
            else:
                of_rows.addmm_(of_narrow, down)
        return of_rows, of_dropped, of_narrow.T @ adapted, upstream.T @ narrow, None, None, None

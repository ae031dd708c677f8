"""Computes frozen linear layers and their adapters as one operation, which keeps a small adapter in 16 bits.

PEFT rounds the frozen product to 16 bits and then adds the adapter's output. That loses every output that is smaller
than half the distance between two 16-bit numbers, which is most of a young adapter. Here the adapter's output comes
first, and the frozen product is added to it in the product's fp32 accumulator, so the sum is rounded once.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from vlm_finetune.engine.kernels import onednn
from vlm_finetune.engine.kernels.frozen_weights import has_readable_weight, is_4bit, weight_matrix
from vlm_finetune.engine.overrides import Forwards, is_stock

MOST_DECODED_ROWS = 128
"""A pass of at most this many tokens, without gradients, is taken for a step of decoding."""


def fused_lora_forwards(modules: Iterable[Any]) -> Forwards:
    return {module: partial(_forward, module, module.active_adapters[0]) for module in modules if is_plain_lora(module)}


def shared_adapter(layers: Sequence[Any]) -> str | None:
    """The name of the layers' adapter, if they can go through `project` together. Dropout would differ among them."""
    if not all(map(is_plain_lora, layers)):
        return None
    name = layers[0].active_adapters[0]
    alike = all(each.active_adapters == [name] and isinstance(each.lora_dropout[name], nn.Identity) for each in layers)
    return name if alike else None


def project(layers: Sequence[Any], name: str, states: Tensor) -> list[Tensor]:
    """Each layer's output for the same input."""
    device = states.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocasts else states.dtype
    bases = [layer.base_layer for layer in layers]
    # To decode, bitsandbytes multiplies by the packed weights, which reads far less memory than unpacking them.
    decodes_4bit = not torch.is_grad_enabled() and states.shape[:-1].numel() <= MOST_DECODED_ROWS and is_4bit(bases[0])
    if decodes_4bit or any(layer.disable_adapters or layer.merged for layer in layers):
        return [type(layer).forward(layer, states) for layer in layers]
    frozen = [base.weight for base in bases]
    downs, ups = [layer.lora_A[name].weight for layer in layers], [layer.lora_B[name].weight for layer in layers]
    rows, dropout = states.reshape(-1, states.shape[-1]).to(dtype), layers[0].lora_dropout[name]
    dropped = None if isinstance(dropout, nn.Identity) else dropout(rows)
    scales = [layer.scaling[name] for layer in layers]
    outputs = _LoraLinears.apply(rows, dropped, frozen, bases, scales, *downs, *ups)
    return [output.view(*states.shape[:-1], output.shape[-1]) for output in outputs]


def is_plain_lora(layer: Any) -> bool:
    """Return whether the layer is plain LoRA: no DoRA or other variant, and nothing trained but the two matrices."""
    if not has_readable_weight(layer) or layer.lora_variant:
        return False
    if len(names := layer.active_adapters) != 1 or names[0] not in layer.lora_A:
        return False
    frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    return frozen and layer.lora_B[names[0]].bias is None and is_stock(layer) and is_stock(layer.base_layer)


def _forward(layer: Any, name: str, states: Tensor) -> Tensor:
    return project([layer], name, states)[0]


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


class _LoraLinears(torch.autograd.Function):
    """`dropped` is the adapters' input, or None where that is `rows` too. `adapters` are all A, then all B."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        dropped: Tensor | None,
        frozen: Sequence[Tensor],
        bases: Sequence[nn.Linear],
        scales: Sequence[float],
        *adapters: Tensor,
    ) -> tuple[Tensor, ...]:
        adapted, count = rows if dropped is None else dropped, len(frozen)
        down, ups = _joined(adapters[:count], 0).to(rows.dtype), [up.to(rows.dtype) for up in adapters[count:]]
        ctx.scales, ctx.ranks, ctx.has_dropout = scales, [up.shape[1] for up in ups], dropped is not None
        narrow = linear(adapted, down)
        ctx.by_onednn = [onednn.pays(base, len(rows)) for base in bases]
        ctx.bases, outputs = bases, []
        layers = zip(bases, frozen, scales, narrow.split(ctx.ranks, 1), ups, ctx.by_onednn, strict=True)
        for base, weight, scale, own, up, by_onednn in layers:
            matrix, own = weight_matrix(base, weight, rows.dtype), own.mul_(scale)
            if rows.dtype == torch.float32:  # fp32 keeps a small adapter in either order, and oneDNN needs this one
                product = (onednn.product if by_onednn else linear)(rows, matrix, base.bias)
                outputs.append(product.addmm_(own, up.T))
            else:
                output = linear(own, up).addmm_(rows, matrix.T)
                # The bias comes last. Added to the adapter's output first, it would round that away.
                outputs.append(output if base.bias is None else output.add_(base.bias))
        ctx.save_for_backward(adapted, narrow, down, *ups, *frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        adapted, narrow, down, *weights = ctx.saved_tensors
        ups, frozen = weights[: len(upstreams)], weights[len(upstreams) :]
        of_ups, of_narrows, of_rows, of_dropped = [], [], None, None
        narrows = narrow.split(ctx.ranks, 1)
        layers = zip(upstreams, ups, ctx.bases, frozen, ctx.scales, narrows, ctx.by_onednn, strict=True)
        for upstream, up, base, weight, scale, own, by_onednn in layers:
            of_ups.append(upstream.T @ own)
            of_narrows.append((upstream @ up).mul_(scale))
            if ctx.needs_input_grad[0] and by_onednn:
                share = onednn.gradient(upstream, weight)
                of_rows = share if of_rows is None else of_rows.add_(share)
            elif ctx.needs_input_grad[0]:
                matrix = weight_matrix(base, weight, upstream.dtype)
                of_rows = upstream @ matrix if of_rows is None else of_rows.addmm_(upstream, matrix)
        of_narrow = _joined(of_narrows, 1)
        if of_rows is not None and ctx.has_dropout:
            of_dropped = of_narrow @ down
        elif of_rows is not None:
            of_rows.addmm_(of_narrow, down)
        return of_rows, of_dropped, None, None, None, *(of_narrow.T @ adapted).split(ctx.ranks), *of_ups

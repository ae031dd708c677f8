"""Implements the `fused_lora` shortcut, which computes frozen linear layers and their adapters as one operation.

Each layer computes `x @ W.T + scale * (x @ A.T) @ B.T + bias` (LoRA, Hu et al. 2021, arXiv:2106.09685).

PEFT rounds the frozen product to 16 bits and then adds the adapter's output. That loses every output that is smaller
than half the distance between two 16-bit numbers, which is most of a young adapter. Here the adapter's output comes
first, and the frozen product is added to it in the product's fp32 accumulator, so the sum is rounded once.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from vlm_finetune.engine.kernels.adapter_casts import weight_of
from vlm_finetune.engine.overrides import Forwards, is_stock

MOST_DECODED_ROWS = 128
"""A pass of at most this many tokens, without gradients, is taken for a step of decoding."""
_RECIPE = "recomputed_by"


def recomputable(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `function(*inputs)`, with a note that lets `project` keep the inputs in its place for the backward pass.

    This saves memory if something else keeps the inputs anyway. The function must be cheap, and not random.
    """
    output = function(*inputs)
    vars(output)[_RECIPE] = function, inputs
    return output


def fused_lora_forwards(modules: Iterable[Any]) -> Forwards:
    """Return new forward functions for the plain LoRA layers among `modules`."""
    return {module: partial(_forward, module, module.active_adapters[0]) for module in modules if is_plain_lora(module)}


def is_plain_lora(layer: Any) -> bool:
    """Return whether the layer is plain LoRA: no DoRA or other variant, and nothing trained but the two matrices."""
    if not _has_readable_weight(layer) or layer.lora_variant:
        return False
    names = layer.active_adapters
    if len(names) != 1 or names[0] not in layer.lora_A:
        return False
    is_frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    return is_frozen and layer.lora_B[names[0]].bias is None and is_stock(layer) and is_stock(layer.base_layer)


def shared_adapter(layers: Sequence[Any]) -> str | None:
    """Return the name of the layers' adapter if `project` can compute them together, or else None.

    Layers with dropout cannot be computed together, since each must draw its own mask.
    """
    if not all(map(is_plain_lora, layers)):
        return None
    name: str = layers[0].active_adapters[0]
    for layer in layers:
        if layer.active_adapters != [name] or not isinstance(layer.lora_dropout[name], nn.Identity):
            return None
    return name


def project(layers: Sequence[Any], name: str, states: Tensor) -> list[Tensor]:
    """Apply several LoRA layers with the adapter `name` to one input of shape (..., inputs).

    Return each layer's output, of shape (..., outputs).
    """
    bases = [layer.base_layer for layer in layers]
    # To decode, bitsandbytes multiplies by the packed weights, which reads far less memory than unpacking them.
    is_decoding = not torch.is_grad_enabled() and states.shape[:-1].numel() <= MOST_DECODED_ROWS
    if (is_decoding and is_4bit(bases[0])) or any(layer.disable_adapters or layer.merged for layer in layers):
        return [type(layer).forward(layer, states) for layer in layers]

    dtype = product_dtype(states)
    rows = states.reshape(-1, states.shape[-1]).to(dtype)
    dropout = layers[0].lora_dropout[name]
    dropped = None if isinstance(dropout, nn.Identity) else dropout(rows)
    frozen = [base.weight for base in bases]
    scales = [layer.scaling[name] for layer in layers]
    downs = [weight_of(layer.lora_A[name]) for layer in layers]
    ups = [weight_of(layer.lora_B[name]) for layer in layers]
    recipe = vars(states).get(_RECIPE) if dropped is None else None
    outputs = _LoraLinears.apply(rows, dropped, recipe, frozen, bases, scales, *downs, *ups)
    return [output.view(*states.shape[:-1], output.shape[-1]) for output in outputs]


def product_dtype(states: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would compute on this input."""
    device = states.device.type
    autocasts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else states.dtype


def weight_matrix(base: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `weight`, which belongs to the frozen layer `base`, as a matrix of (outputs, inputs) in `dtype`."""
    if is_4bit(base):
        from bitsandbytes.functional import dequantize_4bit

        # A weight that FSDP2 has gathered has lost its scales, so bitsandbytes keeps them on the layer too.
        scales = getattr(weight, "quant_state", None) or base.quant_state
        weight = dequantize_4bit(weight.data, scales)
    elif isinstance(base, Conv1D):
        weight = weight.T
    return weight.to(dtype)


def _has_readable_weight(layer: Any) -> bool:
    """Return whether this is one of PEFT's LoRA layers around a frozen layer that `weight_matrix` can read."""
    if type(layer) is lora.Linear:
        return type(layer.base_layer) in (nn.Linear, Conv1D)
    # PEFT defines this class only where bitsandbytes is installed. In fp32, the kernel of bitsandbytes loses nothing.
    is_qlora = isinstance(layer, lora.LoraLayer) and type(layer) is getattr(lora, "Linear4bit", None)
    return is_qlora and layer.base_layer.compute_dtype in (torch.bfloat16, torch.float16)


def is_4bit(base: nn.Module) -> bool:
    return hasattr(base, "quant_state")


def _forward(layer: Any, name: str, states: Tensor) -> Tensor:
    return project([layer], name, states)[0]


class _LoraLinears(torch.autograd.Function):
    """Computes several LoRA layers on one input, with one matrix product for all of their A matrices.

    `rows` is (tokens, inputs). `dropped` is `rows` after the adapters' dropout, or None if they have none. `recipe` is
    the note of `recomputable` for `rows`, if it has one. `adapters` lists every A (rank, inputs), and then every B
    (outputs, rank). Each output is (tokens, outputs).
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        dropped: Tensor | None,
        recipe: tuple[Callable[..., Tensor], tuple[Tensor, ...]] | None,
        frozen: Sequence[Tensor],
        bases: Sequence[nn.Linear],
        scales: Sequence[float],
        *adapters: Tensor,
    ) -> tuple[Tensor, ...]:
        adapter_input = rows if dropped is None else dropped
        down = (adapters[0] if len(frozen) == 1 else torch.cat(adapters[: len(frozen)])).to(rows.dtype)
        ups = [up.to(rows.dtype) for up in adapters[len(frozen) :]]
        ranks = [up.shape[1] for up in ups]
        low_ranks = linear(adapter_input, down)  # (tokens, sum of the ranks)
        outputs = []
        for base, weight, scale, low_rank, up in zip(
            bases, frozen, scales, low_ranks.split(ranks, 1), ups, strict=True
        ):
            matrix = weight_matrix(base, weight, rows.dtype)
            if rows.dtype == torch.float32:  # fp32 keeps a small adapter in either order
                outputs.append(linear(rows, matrix, base.bias).addmm_(low_rank, up.T, alpha=scale))
            else:
                output = linear(low_rank, up).addmm_(rows, matrix.T, beta=scale)
                # The bias comes last. Added to the adapter's output first, it would round that away.
                outputs.append(output if base.bias is None else output.add_(base.bias))
        ctx.bases, ctx.scales, ctx.ranks, ctx.has_dropout = bases, scales, ranks, dropped is not None
        ctx.recompute, ingredients = recipe or (torch.detach, (adapter_input,))
        ctx.save_for_backward(low_ranks, down, *ups, *frozen, *ingredients)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        count, (low_ranks, down, *others) = len(grad_outputs), ctx.saved_tensors
        ups, frozen, ingredients = others[:count], others[count : 2 * count], others[2 * count :]
        grad_ups, grad_rows, grad_dropped = [], None, None
        transposed = low_ranks.new_empty(low_ranks.shape[::-1])  # so that each layer's part of it is contiguous
        parts = zip(low_ranks.split(ctx.ranks, 1), transposed.split(ctx.ranks), strict=True)
        layers = zip(grad_outputs, ups, ctx.bases, frozen, ctx.scales, parts, strict=True)
        for grad_output, up, base, weight, scale, (low_rank, its_gradient) in layers:
            # With beta=0, addmm ignores its first argument, and scales the product in the same kernel.
            grad_ups.append(torch.addmm(up, grad_output.T, low_rank, beta=0, alpha=scale))
            its_gradient.addmm_(up.T, grad_output.T, beta=0, alpha=scale)
            if ctx.needs_input_grad[0]:
                matrix = weight_matrix(base, weight, grad_output.dtype)
                grad_rows = grad_output @ matrix if grad_rows is None else grad_rows.addmm_(grad_output, matrix)
        grad_low_rank = transposed.T
        if grad_rows is not None and ctx.has_dropout:
            grad_dropped = grad_low_rank @ down
        elif grad_rows is not None:
            grad_rows.addmm_(grad_low_rank, down)
        adapter_input = ctx.recompute(*ingredients).flatten(0, -2).to(down.dtype)
        grad_downs = (grad_low_rank.T @ adapter_input).split(ctx.ranks)
        return grad_rows, grad_dropped, None, None, None, None, *grad_downs, *grad_ups

"""Computes norms and rotary embeddings with few passes over memory, for the language model and the vision tower."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_finetune.engine.kernels.fused_lora import recomputable


def rms_norm(norm: Any, states: Tensor) -> Tensor:
    """Compute a frozen RMSNorm of Llama's kind. Its output need not be kept for the backward pass."""
    if states.is_cuda and states.dtype == norm.weight.dtype:
        return recomputable(partial(rms_norm_in_one_kernel, norm), states)
    return recomputable(torch.mul, _RmsNorm.apply(states, norm.variance_epsilon), norm.weight)


def rms_norm_in_one_kernel(norm: Any, states: Tensor) -> Tensor:
    """Compute the norm with torch's own function. That is one kernel on a GPU, but many operations on a CPU."""
    with torch.autocast("cuda", enabled=False):  # autocast would make the output fp32
        return nn.functional.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def layer_norm(norm: nn.LayerNorm, states: Tensor) -> Tensor:
    """Compute a LayerNorm in the dtype of its input. It sums in fp32 anyway, so autocast only adds copies."""
    if states.dtype != norm.weight.dtype:
        return nn.LayerNorm.forward(norm, states)
    with torch.autocast("cuda", enabled=False):
        return nn.LayerNorm.forward(norm, states)


class _RmsNorm(torch.autograd.Function):
    """Computes `x / sqrt(mean(x ** 2) + epsilon)` over the last axis."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, epsilon: float) -> Tensor:
        states_fp32 = states.float()
        length = torch.linalg.vector_norm(states_fp32, dim=-1, keepdim=True)
        factor = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        normed = (states_fp32 * factor).to(states.dtype)
        ctx.save_for_backward(normed, factor)
        return normed

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        normed, factor = ctx.saved_tensors
        normed, grad_normed = normed.float(), grad_output.float()
        projection = torch.linalg.vecdot(grad_normed, normed)[..., None]
        return torch.addcmul(grad_normed, normed, projection, value=-1 / normed.shape[-1]).mul_(factor), None


class Rotation(torch.autograd.Function):
    """Applies the rotary position embedding to tensors of shape (..., tokens, heads, head size).

    The gradient of a rotation is the opposite rotation, so the backward pass needs only the angles.
    """

    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, *_rotated(grad_outputs, cos, sin, -1)


def _rotated(heads: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, ...]:
    """Rotate each tensor by the angles if `direction` is 1, and back if it is -1. Each keeps its dtype."""
    half = cos.shape[-1] // 2
    cos, sin = cos[..., None, :], sin[..., None, :half]  # both halves have the same angles
    outputs = []
    for states in heads:
        scaled = states * cos
        outputs.append(scaled if scaled.dtype == states.dtype else torch.empty_like(scaled, dtype=states.dtype))
        halves = zip(scaled.chunk(2, -1), reversed(states.chunk(2, -1)), outputs[-1].chunk(2, -1), strict=True)
        for sign, (own, other, output) in zip((-direction, direction), halves, strict=True):
            torch.addcmul(own, other, sin, value=sign, out=output)
    return tuple(outputs)

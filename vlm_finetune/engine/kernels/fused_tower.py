"""Implements `fused_tower`, which computes the vision towers of the Qwen family in fewer and larger operations.

A patch attends only inside its window, which is a whole image or a small square of it. The stock tower calls the
attention kernel once for each window, which makes about 2,000 calls for one page in Qwen2.5-VL. Here, a block makes one
call of the variable-length kernel, or else one call for all windows of each length.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from vlm_finetune.engine.kernels.elementwise import Rotation, layer_norm, rms_norm
from vlm_finetune.engine.overrides import Forwards, is_stock
from vlm_finetune.engine.tree.varlen import takes_heads, window_attention
from vlm_finetune.utils.ranks import to_device

_SOURCES = {
    f"transformers.models.{name}.modeling_{name}"
    for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
}
_WINDOWS = "windows"


def fused_tower_forwards(tower: Any, prefers_varlen: bool) -> Forwards:
    """Return new forward functions for a Qwen tower's patch embedding, norms and attention. Other towers get none."""
    if type(tower).__module__ not in _SOURCES:
        return {}
    forwards: dict[nn.Module, Any] = {}
    convolution = getattr(tower.patch_embed, "proj", None)
    if type(convolution) is nn.Conv3d and is_stock(convolution):
        forwards[convolution] = partial(_embed_patches, convolution)
    for block in tower.blocks:
        forwards[block.attn] = partial(_attention, block.attn, prefers_varlen)
        for norm in (block.norm1, block.norm2):
            if type(norm) is nn.LayerNorm:
                forwards[norm] = partial(layer_norm, norm)
            elif type(norm).__module__ in _SOURCES and not norm.weight.requires_grad:
                forwards[norm] = partial(rms_norm, norm)
    return {module: forward for module, forward in forwards.items() if is_stock(module) and _is_unwrapped(module)}


def _is_unwrapped(module: nn.Module) -> bool:
    """Return whether this is the model's own module, and not a wrapper that PEFT has put in its place."""
    return not type(module).__module__.startswith("peft.")


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Compute a convolution whose kernel is as large as each input, as the matrix product that it is."""
    return linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)[..., None, None, None]


def _attention(
    attention: Any,
    prefers_varlen: bool,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> Any:
    """Compute a block's attention. This has the signature of the module's own `forward`.

    `hidden_states` and the result are (patches, hidden size). `cu_seqlens` has the bounds of the windows.
    """
    states = attention.qkv(hidden_states).unflatten(1, (3 * attention.num_heads, -1))
    query_and_key, value = states.split([2 * attention.num_heads, attention.num_heads], 1)
    (rotated,) = Rotation.apply(*(angles.float() for angles in position_embeddings), query_and_key)
    query, key = rotated.chunk(2, 1)
    windows = _Windows.of(cu_seqlens, value.device)
    if prefers_varlen and takes_heads(query, value):
        output = window_attention(query, key, value, windows.bounds, windows.longest, attention.scaling)
    else:
        output = windows.attend_by_length(query, key, value, attention.scaling)
    return attention.proj(output.flatten(1))


class _Windows:
    """Describes the windows of one pass of the tower, in the forms that the two kernels take."""

    def __init__(self, bounds: Tensor, device: torch.device) -> None:
        self._host_bounds, self._device = np.array(bounds.tolist(), np.int32), device
        self._lengths = np.diff(self._host_bounds)
        self.longest = int(self._lengths.max())

    @classmethod
    def of(cls, bounds: Tensor, device: torch.device) -> "_Windows":
        """Return the windows with these bounds. All blocks get the same tensor, so the result is kept on it."""
        by_device: dict[torch.device, _Windows] = vars(bounds).setdefault(_WINDOWS, {})
        if device not in by_device:
            by_device[device] = cls(bounds, device)
        return by_device[device]

    @cached_property
    def bounds(self) -> Tensor:
        return to_device(torch.from_numpy(self._host_bounds), self._device)

    @cached_property
    def _order(self) -> tuple[Tensor, Tensor]:
        """Return the permutation that sorts the patches by the length of their window, and its inverse."""
        order = np.argsort(np.repeat(self._lengths, self._lengths), kind="stable")
        forward, back = (to_device(torch.from_numpy(each), self._device) for each in (order, np.argsort(order)))
        return forward, back

    def attend_by_length(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Compute attention with the windows of each length as one batch. All tensors are (patches, heads, size)."""
        lengths, counts = np.unique(self._lengths, return_counts=True)
        states = [query, key, value]
        if len(lengths) > 1:
            states = [tensor.index_select(0, self._order[0]) for tensor in states]
        outputs = []
        for length, *parts in zip(lengths, *(each.split((lengths * counts).tolist()) for each in states), strict=True):
            queries, keys, values = (part.unflatten(0, (-1, int(length))).transpose(1, 2) for part in parts)
            output = scaled_dot_product_attention(queries, keys, values, scale=scale)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._order[1]) if len(lengths) > 1 else outputs[0]

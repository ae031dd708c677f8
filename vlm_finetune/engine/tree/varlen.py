"""Implements `varlen_attention`, which computes tree attention as one call of FlashAttention's variable-length kernel.

It needs no mask and no compiling. Each branch is a sequence whose queries are its own nodes, and whose keys are its
ancestors and then those nodes. The kernel aligns its causal mask to a sequence's last key, which gives exactly the
tree's mask.
"""

import inspect
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from vlm_finetune.engine.tree.prefix_tree import Branch
from vlm_finetune.utils.ranks import to_device

_LARGEST_HEAD = 256
_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11


@dataclass(frozen=True)
class Sequences:
    """Describes a tree's branches as the kernel's sequences.

    `keys` lists the nodes of every branch's keys, branch after branch. It is None if no branch has ancestors, since
    the keys are then in order. The two `bounds` are the cumulative numbers of queries and of keys: (branches + 1,).
    """

    keys: Tensor | None
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, branches: list[Branch], device: torch.device) -> "Sequences":
        """Return the sequences of these branches, with their tensors on `device`."""
        keys = [branch.keys for branch in branches]
        query_counts = [branch.stop - branch.start for branch in branches]
        key_counts = [len(nodes) for nodes in keys]

        def bounds(counts: list[int]) -> Tensor:
            return to_device(torch.from_numpy(np.cumsum([0, *counts], dtype=np.int32)), device)

        nodes = None if key_counts == query_counts else to_device(torch.from_numpy(np.concatenate(keys)), device)
        return cls(nodes, bounds(query_counts), bounds(key_counts), max(query_counts), max(key_counts))


def has_varlen_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the kernel runs on this device in this dtype. It needs 16 bits, and an Ampere or newer GPU."""
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_heads(query: Tensor, value: Tensor) -> bool:
    """Return whether the kernel supports the head sizes of these tensors."""
    size = query.shape[-1]
    return size == value.shape[-1] and size % 8 == 0 and size <= _LARGEST_HEAD


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scaling: float | None, window: int | None
) -> Tensor:
    """Compute tree attention, from inputs of (1, heads, nodes, head size) to (1, nodes, heads, head size)."""
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if sequences.keys is not None:
        key, value = (states.index_select(0, sequences.keys.to(query.device)) for states in (key, value))
    if not _TAKES_GROUPED_HEADS:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    output = varlen_attn(
        query.contiguous(),
        key,
        value,
        sequences.query_bounds.to(query.device),
        sequences.key_bounds.to(query.device),
        sequences.most_queries,
        sequences.most_keys,
        scale=scaling,
        window_size=(-1 if window is None else window - 1, 0),
        **({"enable_gqa": True} if _TAKES_GROUPED_HEADS else {}),  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output[None]


def window_attention(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scaling: float) -> Tensor:
    """Compute attention in both directions inside each window. All tensors are (patches, heads, head size)."""
    # This limit on the distance excludes no patch. It stops torch from choosing cuDNN, which is slow on new shapes.
    reach = longest, longest
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scaling, window_size=reach)
    assert isinstance(output, Tensor)
    return output

"""Attention in which each token sees its ancestors in the prefix tree, and nothing else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from vlm_finetune.engine.tree.decoding import States, Step
from vlm_finetune.engine.tree.prefix_tree import Branch, PrefixTree
from vlm_finetune.engine.tree.varlen import Sequences, takes_heads, varlen_attention
from vlm_finetune.utils.ranks import to_device

TREE_ATTENTION = "vlm_finetune_tree"

# What one more kernel call costs, in query-key pairs.
_CALL_COST = {"cpu": 96**2}
_ACCELERATOR_CALL_COST = 768**2


@dataclass(frozen=True)
class Block(Branch):
    """Neighbouring branches. All of their ancestors are in the block, or are ancestors of its first node."""

    is_one_branch: bool = False

    @property
    def is_nearly_a_row(self) -> bool:
        """Plain causal attention, which skips half of the pairs, is then cheaper even with idle queries in front."""
        return self.is_one_branch and 4 * len(self.ancestors) <= self.stop - self.start

    @property
    def cost(self) -> int:
        return (self.stop - self.start) * (len(self.ancestors) + self.stop - self.start)


def plan_blocks(branches: list[Branch], call_cost: int) -> list[Block]:
    """Join neighbouring branches while that wastes less than another call would."""
    blocks: list[Block] = []
    for branch in branches:
        alone = Block(branch.start, branch.stop, branch.ancestors, is_one_branch=True)
        if blocks:
            joined = Block(blocks[-1].start, branch.stop, blocks[-1].ancestors)
            if joined.cost <= blocks[-1].cost + alone.cost + call_cost:
                blocks[-1] = joined
                continue
        blocks.append(alone)
    return blocks


class TreeLayout:
    """One micro-batch's blocks and masks, shared by all layers. Its cost grows with each tree, not with their sum."""

    def __init__(
        self,
        tree: PrefixTree,
        is_image: NDArray[np.bool_],
        sees_whole_image: Callable[[bool], bool],
        device: torch.device,
        prefers_varlen: bool = False,
        block_kernel: Callable[..., Tensor] | None = None,
    ) -> None:
        self.prefers_varlen, self.block_kernel = prefers_varlen, block_kernel
        self._has_image = bool(is_image.any())
        self.tree, self._sees_whole_image, self._device = tree, sees_whole_image, device
        self.blocks = plan_blocks(tree.branches, _CALL_COST.get(device.type, _ACCELERATOR_CALL_COST))
        keys = [block.keys for block in self.blocks]
        self.query_counts = [block.stop - block.start for block in self.blocks]
        self.key_counts = [len(nodes) for nodes in keys]
        self.keys = to_device(torch.from_numpy(np.concatenate(keys)), device)
        self.uses = 0
        """How many layers have attended by this layout."""
        self.kept: States | None = None
        """Where it is a list, each layer adds its keys and values."""
        self._image_end = _run_ends(is_image)
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences.of(self.tree.branches, self._device)

    def is_causal(self, window: int | None) -> bool:
        """Whether no token sees a later one, in a layer with this window."""
        return self.tree.two_way_end is None and not (self._has_image and self._sees_whole_image(window is not None))

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """An additive mask for each block."""
        if (window, dtype) not in self._masks:
            whole_image = self._sees_whole_image(window is not None)
            last_seen = self._image_end if whole_image else np.arange(len(self.tree))
            reach = self.tree.depth
            if (ends := self.tree.two_way_end) is not None:  # no window holds inside such a prefix
                last_seen, reach = np.maximum(last_seen, ends), np.where(ends < 0, reach, 0)
            columns = np.stack([last_seen, self.tree.subtree_end, self.tree.depth, reach])
            nodes = to_device(torch.from_numpy(columns), self._device)
            self._masks[window, dtype] = [
                self._mask(block, keys, nodes, window, dtype)
                for block, keys in zip(self.blocks, self.keys.split(self.key_counts), strict=True)
            ]
        return self._masks[window, dtype]

    def _mask(self, block: Block, keys: Tensor, nodes: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        last_seen, end, depth, reach = nodes
        queries = torch.arange(block.start, block.stop, device=self._device)[:, None]
        seen = (keys <= last_seen[queries]) & (queries < end[keys])
        if window is not None:
            seen &= reach[queries] - depth[keys] < window
        return torch.zeros(seen.shape, dtype=dtype, device=self._device).masked_fill_(~seen, -torch.inf)


def _run_ends(is_image: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For an image token, the last node of its run of image tokens. For any other node, the node itself."""
    nodes = np.arange(len(is_image))
    ends = nodes[~(is_image & np.append(is_image[1:], False))]
    return ends[np.searchsorted(ends, nodes)]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """From Hopper on, SDPA prefers cuDNN, which builds a plan for each new shape. Nearly all of ours are new."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: TreeLayout | Step,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Has the signature of transformers' attention functions. Tensors are (1, heads, nodes, head size)."""
    if attention_mask is not None or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("the model's attention has a mask, sinks or a bias of its own")
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    cap = partial(_capped_attention, dropout=dropout, scaling=scaling or query.shape[-1] ** -0.5, cap=softcap)
    if isinstance(tree_layout, Step):
        kernel = partial(scaled_dot_product_attention, scale=scaling) if softcap is None else cap
        return tree_layout.attend(kernel, query, key, value, window), None
    tree_layout.uses += 1
    if tree_layout.kept is not None:
        tree_layout.kept.append((key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)))
    is_causal = tree_layout.is_causal(window)
    if tree_layout.prefers_varlen and is_causal and softcap is None and takes_heads(query, value) and not dropout:
        return varlen_attention(query, key, value, tree_layout.sequences, scaling, window), None
    # Otherwise one kernel call for each block. A model may be spread over several devices.
    nodes = tree_layout.keys.to(query.device)
    masks = [mask.to(query.device) for mask in tree_layout.masks(window, value.dtype)]
    key, value = key.index_select(2, nodes), value.index_select(2, nodes)
    takes_groups = query.device.type == "cpu" and softcap is None  # on a GPU, no fast kernel takes them with a mask
    if not takes_groups:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    keys, values = (states.split(tree_layout.key_counts, dim=2) for states in (key, value))
    blocks = zip(query.split(tree_layout.query_counts, 2), keys, values, masks, strict=True)
    if tree_layout.block_kernel and takes_groups and value.dtype == torch.bfloat16 and not dropout:
        outputs = [tree_layout.block_kernel(*block, scaling or query.shape[-1] ** -0.5, is_causal) for block in blocks]
    elif softcap is None:
        attend = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scaling, enable_gqa=takes_groups)
        is_plain = window is None and is_causal
        outputs = [
            _causal_attention(attend, *states[:3]) if is_plain and block.is_nearly_a_row else attend(*states)
            for block, states in zip(tree_layout.blocks, blocks, strict=True)
        ]
    else:
        outputs = [cap(*block) for block in blocks]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _causal_attention(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """torch aligns its causal mask to the first key, so each ancestor gets a query, whose output is dropped."""
    ancestors = key.shape[2] - query.shape[2]
    return attend(nn.functional.pad(query, (0, 0, ancestors, 0)), key, value, is_causal=True)[:, :, ancestors:]


def _configured_window(module: Any) -> int | None:
    """Some models leave the window to their mask, and do not tell the attention function."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)


def _capped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scaling: float, cap: Any
) -> Tensor:
    scores = torch.tanh(query @ key.transpose(2, 3) * scaling / cap) * cap + mask
    return nn.functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


# Adds a name to transformers' registry. No model uses it unless it is switched to that name.
AttentionInterface.register(TREE_ATTENTION, tree_attention)

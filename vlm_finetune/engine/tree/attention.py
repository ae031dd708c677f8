"""Computes attention over a prefix tree, where each token attends to itself and its ancestors, and to nothing else.

The tree is cut into blocks of neighbouring branches, and each block is one call of `scaled_dot_product_attention`
(SDPA) with a mask. So the cost grows with the square of a block's length, and not with that of the whole batch.
"""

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
    """Represents neighbouring branches whose attention is computed in one kernel call.

    Every ancestor of a node in the block is either in the block, or an ancestor of the block's first node.
    """

    is_one_branch: bool = False

    @property
    def is_nearly_a_row(self) -> bool:
        """Return whether the block is one branch with few ancestors.

        Plain causal attention, which skips half of the pairs, is then cheaper, even with dummy queries for the
        ancestors.
        """
        return self.is_one_branch and 4 * len(self.ancestors) <= self.stop - self.start

    @property
    def cost(self) -> int:
        """Return the number of query-key pairs in the block."""
        return (self.stop - self.start) * (len(self.ancestors) + self.stop - self.start)


def plan_blocks(branches: list[Branch], call_cost: int) -> list[Block]:
    """Group the branches into blocks. Neighbours are joined while that wastes less than another call would cost."""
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
    """Contains the blocks and masks of one micro-batch's tree.

    All layers share it, and get it as the argument `tree_layout`.

    `is_image` marks the nodes that are image tokens. `sees_whole_image(sliding)` says whether those attend to each
    other in both directions. `prefers_varlen` and `block_kernel` turn on the shortcuts that replace SDPA.
    """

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
        """How many layers have used this layout. The start-up comparison checks that all of them do."""
        self.kept: States | None = None
        """Set this to a list to have each layer append its keys and values, as generation needs."""
        self.prompts = 0
        """How many of the tree's first rows are prompts, whose answers are generated next."""
        self.carried: list[Tensor] = []
        """What the layers without keys and values need to continue the prompts. Each tensor is (prompts, ...)."""
        self._image_end = _run_ends(is_image)
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    @cached_property
    def sequences(self) -> Sequences:
        """Return the tree's branches in the form that the variable-length kernel takes."""
        return Sequences.of(self.tree.branches, self._device)

    def note_attention(self, key: Tensor, value: Tensor) -> None:
        """Count an attention layer, and keep its keys and values if they are wanted: (1, heads, nodes, head size)."""
        self.uses += 1
        if self.kept is not None:
            self.kept.append((key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)))

    def is_causal(self, window: int | None) -> bool:
        """Return whether no token attends to a later one, in a layer with this sliding window."""
        return self.tree.two_way_end is None and not (self._has_image and self._sees_whole_image(window is not None))

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Return an additive mask of shape (queries, keys) for each block, for a layer with this sliding window."""
        if (window, dtype) not in self._masks:
            whole_image = self._sees_whole_image(window is not None)
            last_seen = self._image_end if whole_image else np.arange(len(self.tree))
            reach = self.tree.depth
            ends = self.tree.two_way_end
            if ends is not None:  # the window does not apply inside a bidirectional prefix
                last_seen, reach = np.maximum(last_seen, ends), np.where(ends < 0, reach, 0)
            columns = np.stack([last_seen, self.tree.subtree_end, self.tree.depth, reach])
            nodes = to_device(torch.from_numpy(columns), self._device)
            self._masks[window, dtype] = [
                self._mask(block, keys, nodes, window, dtype)
                for block, keys in zip(self.blocks, self.keys.split(self.key_counts), strict=True)
            ]
        return self._masks[window, dtype]

    def _mask(self, block: Block, keys: Tensor, nodes: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return one block's mask, which is 0 where a query may attend to a key and -inf elsewhere.

        `nodes` has shape (4, nodes). For each node it gives the last node that it may attend to, the end of its
        subtree, its depth, and the depth from which its sliding window is counted.
        """
        last_seen, end, depth, reach = nodes
        queries = torch.arange(block.start, block.stop, device=self._device)[:, None]
        seen = (keys <= last_seen[queries]) & (queries < end[keys])
        if window is not None:
            seen &= reach[queries] - depth[keys] < window
        return torch.zeros(seen.shape, dtype=dtype, device=self._device).masked_fill_(~seen, -torch.inf)


def _run_ends(is_image: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the last node of its run of image tokens for each image token, and the node itself for any other."""
    nodes = np.arange(len(is_image))
    ends = nodes[~(is_image & np.append(is_image[1:], False))]
    return ends[np.searchsorted(ends, nodes)]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA from using cuDNN inside the block.

    From Hopper GPUs on, SDPA prefers cuDNN, which builds a plan for each new shape. Nearly all of our shapes are new.
    """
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
    """Compute one layer's attention over a prefix tree, or for one decoding step.

    This has the signature of transformers' attention functions. `query` is (1, heads, nodes, head size), and `key` and
    `value` are (1, key heads, nodes, head size). The result is (1, nodes, heads, head size).
    """
    if attention_mask is not None or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("the model's attention has a mask, sinks or a bias of its own")
    window = options["sliding_window"] if "sliding_window" in options else _configured_window(module)
    scale = scaling or query.shape[-1] ** -0.5
    capped_attention = partial(_capped_attention, dropout=dropout, scaling=scale, cap=softcap)
    if isinstance(tree_layout, Step):
        kernel = partial(scaled_dot_product_attention, scale=scaling) if softcap is None else capped_attention
        return tree_layout.attend(kernel, query, key, value, window), None

    tree_layout.note_attention(key, value)
    is_causal = tree_layout.is_causal(window)
    if tree_layout.prefers_varlen and is_causal and softcap is None and takes_heads(query, value) and not dropout:
        return varlen_attention(query, key, value, tree_layout.sequences, scaling, window), None

    # On a GPU, no fast kernel takes grouped key heads together with a mask.
    grouped_heads = query.device.type == "cpu" and softcap is None
    sdpa = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scaling, enable_gqa=grouped_heads)
    outputs = []
    for block, queries, keys, values, mask in _split_into_blocks(tree_layout, query, key, value, window, grouped_heads):
        if softcap is not None:
            output = capped_attention(queries, keys, values, mask)
        elif tree_layout.block_kernel and grouped_heads and value.dtype == torch.bfloat16 and not dropout:
            output = tree_layout.block_kernel(queries, keys, values, mask, scale, is_causal)
        elif window is None and is_causal and block.is_nearly_a_row:
            output = _causal_attention(sdpa, queries, keys, values)
        else:
            output = sdpa(queries, keys, values, mask)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous(), None


def _split_into_blocks(
    layout: TreeLayout, query: Tensor, key: Tensor, value: Tensor, window: int | None, grouped_heads: bool
) -> Iterator[tuple[Block, Tensor, Tensor, Tensor, Tensor]]:
    """Return each block with its queries, keys, values and mask.

    Unless `grouped_heads` is set, the keys and values are repeated to have as many heads as the queries.
    """
    # A model may be spread over several devices.
    nodes = layout.keys.to(query.device)
    masks = [mask.to(query.device) for mask in layout.masks(window, value.dtype)]
    if layout.key_counts != layout.query_counts:  # or else no block has ancestors, and the keys are in order
        key, value = key.index_select(2, nodes), value.index_select(2, nodes)
    if not grouped_heads:
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    queries = query.split(layout.query_counts, dim=2)
    keys, values = key.split(layout.key_counts, dim=2), value.split(layout.key_counts, dim=2)
    return zip(layout.blocks, queries, keys, values, masks, strict=True)


def _causal_attention(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute one branch's attention with SDPA's own causal mask.

    That mask is aligned to the first key, so each ancestor gets a dummy query, whose output is dropped.
    """
    ancestors = key.shape[2] - query.shape[2]
    if not ancestors:
        return attend(query, key, value, is_causal=True)
    return attend(nn.functional.pad(query, (0, 0, ancestors, 0)), key, value, is_causal=True)[:, :, ancestors:]


def _configured_window(module: Any) -> int | None:
    """Return a layer's sliding window from its config. Some models do not pass it to the attention function."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)


def _capped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scaling: float, cap: Any
) -> Tensor:
    """Compute attention whose scores are soft-capped to `cap * tanh(score / cap)`, as in Gemma 2. SDPA cannot."""
    scores = torch.tanh(query @ key.transpose(2, 3) * scaling / cap) * cap + mask
    return nn.functional.dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), dropout) @ value


# Adds a name to transformers' registry. No model uses it unless it is switched to that name.
AttentionInterface.register(TREE_ATTENTION, tree_attention)

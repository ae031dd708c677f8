"""Runs Qwen4's sparse attention on the prefix tree.

Its indexer averages the keys of each group of neighbouring tokens, and scores the groups for each query. The query then
attends to the best groups, up to a budget of tokens, and to the tokens after its last whole group. In a row that is
within the budget, this is plain causal attention.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vlm_finetune.engine.tree.attention import TreeLayout, tree_attention
from vlm_finetune.engine.tree.decoding import Step
from vlm_finetune.utils.ranks import to_device


def indexed_attention(
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    tree_layout: TreeLayout | Step,
    **_: Any,
) -> tuple[Tensor, None]:
    """Replace the `forward` of Qwen4's attention. `hidden_states` and the result are (1, nodes, hidden size)."""
    heads = (*hidden_states.shape[:2], -1, attention.head_dim)
    query, gate = attention.q_proj(hidden_states).unflatten(-1, (-1, 2 * attention.head_dim)).chunk(2, -1)
    key, value = attention.k_proj(hidden_states).view(heads), attention.v_proj(hidden_states).view(heads)
    query, key, value = (states.transpose(1, 2) for states in (attention.q_norm(query), attention.k_norm(key), value))
    query, key = _rotate(attention, query, key, *position_embeddings)
    index = _Index(attention.indexer, hidden_states, *position_embeddings)
    if isinstance(tree_layout, Step):
        seen = index.seen_by_new_tokens(tree_layout)
        kernel = partial(scaled_dot_product_attention, scale=attention.scaling)
        output = tree_layout.attend(kernel, query, key, value, None, seen)
    else:
        output = _attend_on_tree(attention, index, tree_layout, query, key, value)
    return attention.o_proj(output.flatten(2) * gate.flatten(2).sigmoid()), None


def _attend_on_tree(
    attention: Any, index: "_Index", layout: TreeLayout, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Return the attention's output, (1, nodes, heads, head size), from inputs of (1, heads, nodes, head size)."""
    dropout = attention.attention_dropout if attention.training else 0.0
    if layout.kept is not None:
        layout.kept.append((index.keys, index.angles))
    if index.selects_all(int(layout.tree.depth.max()) + 1):
        options = {"tree_layout": layout, "dropout": dropout, "scaling": attention.scaling, "sliding_window": None}
        return tree_attention(attention, query, key, value, None, **options)[0]
    layout.note_attention(key, value)
    outputs, group = [], query.shape[1] // key.shape[1]
    for branch in layout.tree.branches:
        own, nodes = slice(branch.start, branch.stop), to_device(torch.from_numpy(branch.keys), query.device)
        mask = index.selection(index.queries[own], index.keys[nodes], index.angles[nodes])
        keys, values = (states.index_select(2, nodes).repeat_interleave(group, 1) for states in (key, value))
        outputs.append(
            scaled_dot_product_attention(query[:, :, own], keys, values, mask, dropout, scale=attention.scaling)
        )
    return torch.cat(outputs, 2).transpose(1, 2)


class _Index:
    """Has the indexer's queries and keys of one layer's new tokens, and selects the tokens that each attends to."""

    @torch.no_grad()  # a selection has no gradient
    def __init__(self, indexer: Any, states: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._indexer = indexer
        heads = indexer.index_qk_proj(states).unflatten(-1, (-1, indexer.index_head_dim))
        self.queries = _rotate(indexer, indexer.q_layernorm(heads[:, :, :-1]), None, cos, sin, 2)[0]
        """(nodes, heads, head size)"""
        self.keys, self.angles = heads[0, :, -1:], torch.cat([cos, sin], -1)[0, :, None].to(heads.dtype)
        """(nodes, 1, head size), and the cosines and sines of the nodes' positions: (nodes, 1, rotated size * 2)"""
        indexer.k_layernorm(self.keys[:1])  # ZeRO-3 needs every rank to call the same modules, whatever its rows

    def selects_all(self, length: int) -> bool:
        """Return whether every token in a row of this length attends to all tokens before it."""
        return bool(length < self._indexer.token_budget + self._indexer.compress_ratio)

    def seen_by_new_tokens(self, step: Step) -> list[Any] | None:
        """Cache the new keys, and return the slots that each new token attends to. None stands for all of its slots."""
        keys, angles = step.write(self.keys, self.angles)
        if self.selects_all(max(map(len, step.seen))):
            return None
        seen = []
        for query, block, slots in zip(self.queries, step.blocks, step.seen, strict=True):
            (mask,) = self.selection(query[None], keys[block, slots], angles[block, slots])
            seen.append(slots[mask.cpu().numpy()])
        return seen

    @torch.no_grad()
    def selection(self, queries: Tensor, keys: Tensor, angles: Tensor) -> Tensor:
        """Return which tokens of one row each of its last tokens attends to: (queries, keys)."""
        size, budget = self._indexer.compress_ratio, self._indexer.token_budget
        places = torch.arange(len(keys), device=keys.device)
        own_places = places[len(keys) - len(queries) :, None]
        is_earlier = places <= own_places
        if self.selects_all(len(keys)):
            return is_earlier
        whole = len(keys) // size * size
        means = self._indexer.k_layernorm(keys[:whole].unflatten(0, (-1, size)).float().mean(1).to(keys.dtype))
        groups = _rotate(self._indexer, means[None], None, *angles[None, :whole:size, 0].chunk(2, -1), 2)[0, :, 0]
        scores = (queries.float() @ groups.float().T).relu().sum(1)
        whole_groups = (own_places + 1) // size
        scores.masked_fill_(places[: len(groups)] >= whole_groups, -torch.inf)
        is_best = is_earlier.new_zeros(len(queries), len(groups) + 1)
        is_best.scatter_(1, scores.topk(budget // size).indices, True)
        return is_earlier & (is_best[:, places // size] | (places >= whole_groups * size))


def _rotate(module: Any, *arguments: Any) -> Any:
    """Apply the rotary positions with the function of the model that `module` belongs to."""
    return import_module(type(module).__module__).apply_rotary_pos_emb(*arguments)

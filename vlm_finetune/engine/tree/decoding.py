"""Implements the key-value cache for generation. Answers whose prompts have a long common prefix read one copy of it.

The cache is a stack of blocks of equal size, and each slot of a block has one token's key and value. A block serves up
to `BLOCK_ANSWERS` answers. It has their prompts' nodes first, and then their new tokens in the order of arrival.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.utils.ranks import to_device

BLOCK_ANSWERS = 8
"""The most answers that share a block. Each also computes scores for the others' tokens, which the mask drops."""
_SPARE_SLOTS = 128

States = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values.

After a prefill they are (nodes, key heads, head size). In the cache they are (blocks, slots, key heads, head size).
"""


@dataclass(eq=False)
class Prefixes:
    """Contains the result of a prefill: the keys and values of a prefix tree of prompts."""

    paths: list[Numbers]
    """For each prompt, the node of each of its tokens."""
    positions: Numbers
    """The `position_ids` of the nodes: (..., 1, nodes)."""
    states: States
    carried: list[Tensor] = field(default_factory=list)
    """The states of the recurrences and the last inputs of the convolutions, in the order of use: (prompts, ...)."""


@dataclass(eq=False)
class Cursor:
    """Records where the tokens of one answer and of its prompt are in the cache."""

    block: int
    slots: Numbers
    """The block's slots that have the prompt's tokens, and then the answer's."""
    position: Numbers
    """The position of the last token, on each of the model's position axes."""
    carried: list[Tensor] = field(default_factory=list)
    """This answer's own part of each tensor in `Prefixes.carried`, as it is after the last token."""


class DecodingCache:
    """Stores the keys and values of the answers that are being generated.

    Call `admit` for new prompts, `step` before each new token, and `release` when an answer ends.
    """

    def __init__(self) -> None:
        self._states: States = []
        self._shape = 0, 0
        """The numbers of blocks, and of slots in a block, that are allocated."""
        self._used: dict[int, int] = {}
        """For each block in use, how many of its slots are filled."""
        self._readers: dict[int, int] = {}
        """For each block in use, how many answers read it."""
        self._memo: dict[Any, Any] = {}

    def admit(self, prefixes: Prefixes, rows: Sequence[int]) -> list[Cursor]:
        """Copy these prompts of `prefixes` into free blocks, and return a cursor at the end of each.

        Only neighbours in `rows` can share a block, so put prompts with a common prefix next to each other.
        """
        cursors, copies = [], []
        for paths in _group_by_prefix([prefixes.paths[row] for row in rows]):
            block = next(number for number in count() if number not in self._used)
            nodes = np.unique(np.concatenate(paths))
            self._used[block], self._readers[block] = len(nodes), len(paths)
            cursors += [Cursor(block, nodes.searchsorted(path), prefixes.positions[..., path[-1]]) for path in paths]
            copies.append(np.stack([np.full_like(nodes, block), np.arange(len(nodes)), nodes]))
        for cursor, row in zip(cursors, rows, strict=True):
            cursor.carried = [tensor[row] for tensor in prefixes.carried]
        self._make_room(prefixes.states)
        indices = torch.from_numpy(np.concatenate(copies, axis=1))
        new_blocks = torch.tensor(sorted({cursor.block for cursor in cursors}))
        for cached, prefilled in zip(self._states, prefixes.states, strict=True):
            device = cached[0].device
            blocks, slots, sources = to_device(indices, device)
            to_clear = to_device(new_blocks, device)
            for target, source in zip(cached, prefilled, strict=True):
                target.index_fill_(0, to_clear, 0)  # a NaN that an earlier answer left would get through the mask
                target[blocks, slots] = source[sources]
        return cursors

    def release(self, cursor: Cursor) -> None:
        """End an answer. A block is free when its last answer ends, and the memory is freed with the last block."""
        self._readers[cursor.block] -= 1
        if not self._readers[cursor.block]:
            del self._readers[cursor.block], self._used[cursor.block]
        if not self._used:
            self._states, self._shape, self._memo = [], (0, 0), {}

    def step(self, cursors: Sequence[Cursor]) -> "Step":
        """Give each cursor a slot for one more token, and return the `Step` that the model needs to compute it."""
        for cursor in cursors:
            cursor.slots, cursor.position = np.append(cursor.slots, self._used[cursor.block]), cursor.position + 1
            self._used[cursor.block] += 1
        self._make_room(self._states)
        return Step(self._states, cursors, self._memo)

    def _make_room(self, like: States) -> None:
        """Grow the cache if the slots in use do not fit. A new cache takes its heads and dtype from `like`."""
        blocks, slots = max(self._used) + 1, max(self._used.values())
        if blocks <= self._shape[0] and slots <= self._shape[1]:
            return
        self._shape = blocks, slots * 5 // 4 + _SPARE_SLOTS

        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros((*self._shape, *old.shape[-2:]))
            if old.ndim == new.ndim:
                kept = old[:blocks, :slots]
                new[: len(kept), : kept.shape[1]] = kept
            return new

        self._states = self._states or list(like)
        for layer, (keys, values) in enumerate(self._states):  # one at a time, so that memory does not double
            self._states[layer] = resized(keys), resized(values)


def _group_by_prefix(paths: list[Numbers]) -> list[list[Numbers]]:
    """Split the prompts into groups of neighbours. Each shares half of its nodes or more with the one before it."""
    groups: list[list[Numbers]] = []
    for path in paths:
        if groups and len(groups[-1]) < BLOCK_ANSWERS and path[len(path) // 2] in groups[-1][-1]:
            groups[-1].append(path)
        else:
            groups.append([path])
    return groups


class Step:
    """Describes one decoding step, with one new token for each cursor. The model takes it as its `tree_layout`."""

    def __init__(self, states: States, cursors: Sequence[Cursor], memo: dict[Any, Any]) -> None:
        self.memo = memo
        """The model may keep here what it derives from its weights. It lasts as long as the keys and values do."""
        self._states, self.cursors = states, cursors
        self.seen = [cursor.slots for cursor in cursors]
        """For each cursor, the slots of its tokens in its block, with that of the new token."""
        self.positions = torch.from_numpy(np.stack([cursor.position for cursor in cursors], -1))
        self.uses = 0
        blocks = self.blocks = np.array([cursor.block for cursor in cursors])
        self._span = slice(int(blocks.min()), int(blocks.max()) + 1)
        # A cursor's rank is its number among the cursors of its block. `_indices` has its block, rank and new slot.
        ranks = np.tril(blocks[:, None] == blocks, -1).sum(1)
        self._indices = np.stack([blocks - blocks.min(), ranks, [slots[-1] for slots in self.seen]])
        self._shape: list[int] = (self._indices.max(1) + 1).tolist()
        self._prepared: dict[tuple[int | None, int, int, torch.device], tuple[Tensor, ...]] = {}

    def write(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write tensors of (cursors, heads, size) into the cache's next entry, and return that whole entry.

        This is for a layer that caches more than the keys and values of its attention.
        """
        keys, values = self._states[self.uses]
        self.uses += 1
        blocks, slots = to_device(torch.from_numpy(np.stack([self.blocks, self._indices[2]])), keys.device)
        keys[blocks, slots], values[blocks, slots] = key, value
        return keys, values

    def attend(
        self,
        kernel: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        selected: list[Numbers] | None = None,
    ) -> Tensor:
        """Write the next layer's new keys and values into the cache, and compute its attention in one call of `kernel`.

        The inputs are (1, heads, cursors, head size), and the result is (1, cursors, heads, head size). `selected` has
        the slots that each cursor attends to, if those are not all of its own.
        """
        keys, values = (states[self._span, : self._shape[2]] for states in self._states[self.uses])
        self.uses += 1
        heads, group = key.shape[1], query.shape[1] // key.shape[1]
        kind = window, heads, group, values.device
        if selected or kind not in self._prepared:  # the other layers of this kind use the same
            seen = selected or [slots[-window:] if window else slots for slots in self.seen]
            self._prepared[kind] = self._prepare(seen, heads, group, values)
        blocks, ranks, slots, places, mask = self._prepared[kind]
        keys[blocks, slots], values[blocks, slots] = key[0].transpose(0, 1).to(keys.dtype), value[0].transpose(0, 1)
        # The query heads that share a key head are treated as more queries, so that no key is repeated.
        queries = query[0].unflatten(0, (heads, group)).transpose(1, 2)[tuple(places)].to(keys.dtype)
        output = kernel(queries.flatten(2, 3), keys.transpose(1, 2), values.transpose(1, 2), mask)
        return output.unflatten(2, (-1, group))[blocks, :, ranks].flatten(1, 2)[None]

    def _prepare(self, seen: list[Numbers], heads: int, group: int, like: Tensor) -> tuple[Tensor, ...]:
        """Return where each answer's new token goes in the cache, where each query comes from, and the attention mask.

        A token's place is a block, the answer's position in that block (its "rank"), and a slot. The queries' places
        have shape (2, blocks, heads, ranks), and are a key head and a cursor. The mask has shape (blocks, 1,
        ranks * group, slots), where `group` is the number of query heads for each of the `heads` key heads.

        The results are on the device of `like`.
        """
        mask = np.full(self._shape, -np.inf, dtype=np.float32)
        for block, rank, slots in zip(*self._indices[:2], seen, strict=True):
            mask[block, rank, slots] = 0
        cursors = np.zeros(self._shape[:2], np.int64)  # a rank without an answer computes the first one again
        cursors[*self._indices[:2]] = np.arange(len(seen))
        places = np.stack(np.broadcast_arrays(np.arange(heads)[:, None], cursors[:, None]))
        indices, sources = (to_device(torch.from_numpy(each), like.device) for each in (self._indices, places))
        device_mask = to_device(torch.from_numpy(mask), like.device).to(like.dtype)
        return *indices, sources, device_mask.repeat_interleave(group, 1)[:, None]

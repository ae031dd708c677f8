"""Keys and values for decoding. Answers whose prompts have much in common read one copy of what they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.utils.ranks import to_device

BLOCK_ANSWERS = 8
"""The most that share a block. Each computes scores against the others' tokens too, which the mask then drops."""
_SPARE_SLOTS = 128

States = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, with tokens on the first axis."""


class Prefixes:
    """What a pass over a tree of prompts leaves behind."""

    def __init__(self, paths: list[Numbers], positions: Numbers, states: States) -> None:
        self.paths, self.positions, self.states = paths, positions, states


@dataclass(eq=False)
class Cursor:
    """Where one answer stands."""

    block: int
    slots: Numbers
    """Of its prompt's tokens and then its own, in the block."""
    position: Numbers
    """Of its last token, on each of the model's axes."""


class DecodingCache:
    """Blocks of equal size. Each holds a part of a tree of prompts, and then its answers' tokens as they come."""

    def __init__(self) -> None:
        self._states: States = []
        self._shape = 0, 0
        self._used: dict[int, int] = {}
        self._readers: dict[int, int] = {}

    def admit(self, prefixes: Prefixes, rows: Sequence[int]) -> list[Cursor]:
        """A cursor at the end of each of these prompts. Those with much in common should be neighbours."""
        cursors, copies = [], []
        for paths in _sharing([prefixes.paths[row] for row in rows]):
            block, nodes = next(n for n in count() if n not in self._used), np.unique(np.concatenate(paths))
            self._used[block], self._readers[block] = len(nodes), len(paths)
            cursors += [Cursor(block, nodes.searchsorted(path), prefixes.positions[..., path[-1]]) for path in paths]
            copies.append(np.stack([np.full_like(nodes, block), np.arange(len(nodes)), nodes]))
        self._make_room(prefixes.states)
        places = torch.from_numpy(np.concatenate(copies, axis=1))
        taken = torch.tensor(sorted({cursor.block for cursor in cursors}))
        for own, given in zip(self._states, prefixes.states, strict=True):
            (blocks, slots, sources), fresh = (to_device(each, own[0].device) for each in (places, taken))
            for target, source in zip(own, given, strict=True):
                target.index_fill_(0, fresh, 0)  # a NaN that an earlier answer left would get through the mask
                target[blocks, slots] = source[sources]
        return cursors

    def release(self, cursor: Cursor) -> None:
        self._readers[cursor.block] -= 1
        if not self._readers[cursor.block]:
            del self._readers[cursor.block], self._used[cursor.block]
        if not self._used:
            self._states, self._shape = [], (0, 0)

    def step(self, cursors: Sequence[Cursor]) -> "Step":
        """Moves each cursor on by one token."""
        for cursor in cursors:
            cursor.slots, cursor.position = np.append(cursor.slots, self._used[cursor.block]), cursor.position + 1
            self._used[cursor.block] += 1
        self._make_room(self._states)
        return Step(self._states, cursors)

    def _make_room(self, like: States) -> None:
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


def _sharing(paths: list[Numbers]) -> list[list[Numbers]]:
    """Runs of neighbours, each of which shares half of its nodes or more with the one before."""
    runs: list[list[Numbers]] = []
    for path in paths:
        if runs and len(runs[-1]) < BLOCK_ANSWERS and path[len(path) // 2] in runs[-1][-1]:
            runs[-1].append(path)
        else:
            runs.append([path])
    return runs


class Step:
    """One new token for each cursor. The model takes it as its `tree_layout`."""

    def __init__(self, states: States, cursors: Sequence[Cursor]) -> None:
        self._states, self._seen = states, [cursor.slots for cursor in cursors]
        self.positions = torch.from_numpy(np.stack([cursor.position for cursor in cursors], -1))
        self.uses = 0
        blocks = np.array([cursor.block for cursor in cursors])
        self._span = slice(int(blocks.min()), int(blocks.max()) + 1)
        ranks = np.tril(blocks[:, None] == blocks, -1).sum(1)
        self._places = np.stack([blocks - blocks.min(), ranks, [slots[-1] for slots in self._seen]])
        self._shape: list[int] = (self._places.max(1) + 1).tolist()
        self._prepared: dict[tuple[int | None, int, torch.device], tuple[Tensor, ...]] = {}

    def attend(
        self, kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        """From (1, heads, cursors, head size) to (1, cursors, heads, head size), in one call of `kernel`."""
        keys, values = (states[self._span, : self._shape[2]] for states in self._states[self.uses])
        self.uses += 1
        heads, group = key.shape[1], query.shape[1] // key.shape[1]
        blocks, ranks, slots, mask = self._prepare(window, group, values)
        keys[blocks, slots], values[blocks, slots] = key[0].transpose(0, 1).to(keys.dtype), value[0].transpose(0, 1)
        # The heads that share their keys stand as further queries, so that no key is repeated.
        queries = keys.new_zeros((self._shape[0], heads, self._shape[1], group, query.shape[-1]))
        queries[blocks, :, ranks] = query[0].transpose(0, 1).unflatten(1, (heads, group)).to(keys.dtype)
        output = kernel(queries.flatten(2, 3), keys.transpose(1, 2), values.transpose(1, 2), mask)
        return output.unflatten(2, (-1, group))[blocks, :, ranks].flatten(1, 2)[None]

    def _prepare(self, window: int | None, group: int, like: Tensor) -> tuple[Tensor, ...]:
        if (kind := (window, group, like.device)) not in self._prepared:
            mask = np.full(self._shape, -np.inf, dtype=np.float32)
            for block, rank, slots in zip(*self._places[:2], self._seen, strict=True):
                mask[block, rank, slots[-window:] if window else slots] = 0
            places, on_device = (to_device(torch.from_numpy(each), like.device) for each in (self._places, mask))
            self._prepared[kind] = *places, on_device.to(like.dtype).repeat_interleave(group, 1)[:, None]
        return self._prepared[kind]

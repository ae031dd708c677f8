"""Rows as a trie over their tokens, flattened depth first into one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlm_finetune.data.index.row_index import Numbers


@dataclass(frozen=True)
class Branch:
    """The run of nodes that one row adds to the tree."""

    start: int
    stop: int
    ancestors: Numbers

    @property
    def keys(self) -> Numbers:
        """The nodes that its own may attend to."""
        return np.concatenate([self.ancestors, np.arange(self.start, self.stop)])


@dataclass(frozen=True)
class PrefixTree:
    """Node `k` is node `q` or an ancestor of it exactly when `k <= q < subtree_end[k]`."""

    paths: list[Numbers]
    """For each row, the node of each of its tokens."""
    subtree_end: Numbers
    depth: Numbers
    branches: list[Branch]
    two_way_end: Numbers | None = None
    """Where rows have a two-way prefix: for each of its nodes the last one, and -1 for any other node."""

    def __len__(self) -> int:
        return len(self.depth)

    def flatten(self, values: Sequence[Numbers]) -> Numbers:
        """Lay out a value for each row's tokens (on the last axis) in the order of the nodes."""
        flat = np.empty((*values[0].shape[:-1], len(self)), dtype=np.int64)
        for path, row_values in zip(self.paths, values, strict=True):
            flat[..., path] = row_values
        return flat


def build_tree(rows: Sequence[Numbers], share_prefixes: bool = True) -> PrefixTree:
    """Without sharing, each row is a tree of its own, which is plain packing."""
    # Sorted, rows with a common prefix are neighbours, and each adds its nodes in depth-first order.
    order = sorted(range(len(rows)), key=lambda number: rows[number].tobytes())
    subtree_end = np.empty(sum(map(len, rows)), dtype=np.int64)
    depth = np.empty_like(subtree_end)
    paths: dict[int, Numbers] = {}
    branches, size = [], 0
    previous = path = np.empty(0, dtype=np.int64)
    for number in order:
        row = rows[number]
        shared = _common_length(previous, row) if share_prefixes else 0
        subtree_end[path[shared:]] = size
        stop = size + len(row) - shared
        if stop > size:
            branches.append(Branch(size, stop, path[:shared]))
        depth[size:stop] = np.arange(shared, len(row))
        paths[number] = path = np.concatenate([path[:shared], np.arange(size, stop)])
        previous, size = row, stop
    subtree_end[path] = size
    return PrefixTree([paths[number] for number in range(len(rows))], subtree_end[:size], depth[:size], branches)


def _common_length(first: Numbers, second: Numbers) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

"""Builds a prefix tree (a trie) over the rows' tokens, and flattens it depth first into one sequence.

A node is one token. Rows that begin with the same tokens share those nodes, so the model computes them once. For the
rows `A B C` and `A B D`, the sequence is `A B C D`, and `D` attends to `A`, `B` and itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vlm_finetune.data.index.row_index import Numbers


@dataclass(frozen=True)
class Branch:
    """Describes the nodes from `start` to `stop` that one row adds to the tree, and the nodes that precede them."""

    start: int
    stop: int
    ancestors: Numbers

    @property
    def keys(self) -> Numbers:
        """Return the nodes that this branch's nodes may attend to: its ancestors, and then its own nodes."""
        return np.concatenate([self.ancestors, np.arange(self.start, self.stop)])


@dataclass(frozen=True)
class PrefixTree:
    """Represents a prefix tree whose nodes are numbered in depth-first order.

    `subtree_end` and `depth` have shape (nodes,).

    Node `k` is node `q` or an ancestor of it exactly when `k <= q < subtree_end[k]`.
    """

    paths: list[Numbers]
    """For each row, the node of each of its tokens."""
    subtree_end: Numbers
    depth: Numbers
    branches: list[Branch]
    two_way_end: Numbers | None = None
    """For a node in a bidirectional prefix, the prefix's last node, and else -1. None if no row has such a prefix."""

    def __len__(self) -> int:
        return len(self.depth)

    def flatten(self, values: Sequence[Numbers]) -> Numbers:
        """Arrange per-token values in the order of the nodes: from (..., tokens) for each row to (..., nodes)."""
        flat = np.empty((*values[0].shape[:-1], len(self)), dtype=np.int64)
        for path, row_values in zip(self.paths, values, strict=True):
            flat[..., path] = row_values
        return flat


def build_tree(rows: Sequence[Numbers], share_prefixes: bool = True) -> PrefixTree:
    """Build the tree of these rows of tokens. Without `share_prefixes`, each row is its own tree: plain packing."""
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
    """Return the length of the longest common prefix of two rows."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

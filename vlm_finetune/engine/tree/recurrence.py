"""Convolutions and recurrences along a prefix tree, by kernels that know only plain sequences.

Their own arguments for packed rows (`seq_idx`, `cu_seqlens`) cannot fork, and transformers' torch versions lack them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.engine.tree.prefix_tree import PrefixTree
from vlm_finetune.utils.ranks import to_device

_CHUNK = 64  # the kernels pad each sequence to a multiple of it
_MOST_PADDING = 1.25
_BLANK = -1  # in place of a node: zeros

Kernel = Callable[..., tuple[Tensor, Tensor]]
"""From batches of sequences, `initial_state` and `output_final_state`, to the outputs and the final states."""


@dataclass(frozen=True)
class _Run:
    """Nodes in a line, which a kernel takes as one sequence."""

    nodes: Numbers
    parent: int
    """The run of the level before whose final state it starts from."""
    onward: list[Numbers]
    """The paths from its end to the leaves."""


@dataclass(frozen=True)
class _Gathering:
    nodes: Tensor
    places: Tensor

    @classmethod
    def of(cls, nodes: Numbers, own: Numbers, device: torch.device) -> "_Gathering":
        """`own` are the places in `nodes` whose output counts. They hold each node at least once."""
        places = own[np.unique(nodes[own], return_index=True)[1]]
        return cls(*(to_device(torch.from_numpy(each), device) for each in (nodes - _BLANK, places)))

    def from_tree(self, values: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(values[:1]), values]).index_select(0, self.nodes.to(values.device))

    def to_tree(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.places.to(values.device))


class TreeScan:
    """One micro-batch's plan, shared by all layers. Tensors have the nodes on their first axis."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree, self._device = tree, device
        self._windows: dict[int, _Gathering] = {}
        self._levels: list[list[tuple[Tensor, int]]] = []
        """For each call of each level, the parents of its runs and their padded length."""
        padded = []
        for runs in _levels(tree):
            self._levels.append([])
            for call in _calls(runs):
                parents, length = torch.tensor([run.parent for run in call]), len(call[0].nodes)
                self._levels[-1].append((to_device(parents, device), length))
                padded += [np.pad(run.nodes, (0, length - len(run.nodes)), constant_values=_BLANK) for run in call]
        nodes = np.concatenate(padded)
        self._runs = _Gathering.of(nodes, np.flatnonzero(nodes != _BLANK), device)

    def convolve(self, convolution: nn.Conv1d, states: Tensor) -> Tensor:
        """Causally, in one call: each branch follows as many of its ancestors as the convolution reaches."""
        if (reach := convolution.kernel_size[0] - 1) not in self._windows:
            branches, blanks = self.tree.branches, np.full(reach, _BLANK)
            nodes = np.concatenate([np.append(blanks, each.keys)[len(each.ancestors) :] for each in branches])
            own = np.concatenate([np.arange(each.start, each.stop) + reach * n for n, each in enumerate(branches, 1)])
            self._windows[reach] = _Gathering.of(nodes, own, self._device)
        windows = self._windows[reach]
        return windows.to_tree(convolution(windows.from_tree(states).T[None])[0].T)

    def recur(self, kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
        """A root starts from no state, and any other run from its parent's. Zeros must leave a state as it is."""
        sizes = [len(parents) * length for calls in self._levels for parents, length in calls]
        pieces = zip(*(self._runs.from_tree(each).split(sizes) for each in inputs), strict=True)
        outputs: list[Tensor] = []
        states: Tensor | None = None
        for calls in self._levels:
            goes_on, finals = calls is not self._levels[-1], []
            for parents, length in calls:
                initial = None if states is None else states.index_select(0, parents.to(states.device))
                sequences = (each.unflatten(0, (-1, length)) for each in next(pieces))
                output, final = kernel(*sequences, initial_state=initial, output_final_state=goes_on)
                outputs.append(output.flatten(0, 1))
                finals.append(final)
            states = torch.cat(finals) if goes_on else None
        return self._runs.to_tree(torch.cat(outputs))


def _levels(tree: PrefixTree) -> list[list[_Run]]:
    """Each has its longest run first."""
    # A shorter common stretch is not worth a level, and each of its rows repeats it. Beside short rows less will do,
    # so that the start-up comparison's rows hand a state on too.
    least = min(_CHUNK, int(tree.depth.max()) // 8 + 1)
    leaves = [branch.keys for branch in tree.branches if tree.subtree_end[branch.stop - 1] == branch.stop]
    levels, forks = [], {0: leaves}
    while forks:
        runs = []
        for parent, paths in forks.items():
            for _, together in groupby(paths, lambda path: path[:least][-1]):
                group = list(together)
                common = np.intersect1d(group[0], group[-1])
                runs.append(_Run(common, parent, [path[len(common) :] for path in group if len(group) > 1]))
        levels.append(sorted(runs, key=lambda run: -len(run.nodes)))
        forks = {number: run.onward for number, run in enumerate(levels[-1]) if run.onward}
    return levels


def _calls(runs: list[_Run]) -> list[list[_Run]]:
    """Neighbours of like length, so that one long row does not pad all the others."""
    calls: list[list[_Run]] = []
    chunks: list[int] = []
    for run in runs:
        chunks.append(ceil(len(run.nodes) / _CHUNK))
        if calls and len(chunks) * chunks[0] <= _MOST_PADDING * sum(chunks):
            calls[-1].append(run)
        else:
            calls.append([run])
            chunks = chunks[-1:]
    return calls

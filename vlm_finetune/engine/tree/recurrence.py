"""Runs convolutions and recurrences along a prefix tree, with kernels that know only plain sequences.

The tree is cut into runs, which are chains of nodes without a fork. The runs that start at a root are level 0, their
children are level 1, and so on. Each run starts from its parent's final state.

The kernels' own arguments for packed rows (`seq_idx`, `cu_seqlens`) cannot express a fork, and transformers' torch
versions lack them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.decoding import Step
from vlm_finetune.engine.tree.prefix_tree import PrefixTree
from vlm_finetune.utils.ranks import to_device

_CHUNK = 64  # the kernels pad each sequence to a multiple of it
_MOST_PADDING = 1.25
_BLANK = -1  # stands for padding in a list of nodes, and is read as zeros

Kernel = Callable[..., tuple[Tensor, Tensor]]
"""Takes batches of sequences, `initial_state` and `output_final_state`. Returns the outputs and the final states."""


@dataclass(frozen=True)
class _Run:
    """Represents a chain of nodes without a fork, which a kernel takes as one sequence."""

    nodes: Numbers
    parent: int
    """The index, in the previous level, of the run from whose final state this one starts."""
    onward: list[Numbers]
    """The paths from this run's end to the leaves."""


@dataclass(frozen=True)
class _Gathering:
    """Copies values from the tree's order into a kernel's order, with repeats and padding, and back again."""

    nodes: Tensor
    output_indices: Tensor

    @classmethod
    def of(cls, nodes: Numbers, wanted: Numbers, device: torch.device) -> "_Gathering":
        """Build the mapping for `nodes`, which lists the tree's nodes in the kernel's order.

        `wanted` has the indices into `nodes` whose output is valid. They must cover every node at least once.
        """
        _, first_of_each_node = np.unique(nodes[wanted], return_index=True)
        sources = to_device(torch.from_numpy(nodes - _BLANK), device)  # `from_tree` puts a row of zeros at index 0
        return cls(sources, to_device(torch.from_numpy(wanted[first_of_each_node]), device))

    def from_tree(self, values: Tensor) -> Tensor:
        """Rearrange values of shape (nodes, ...) into the kernel's order."""
        return torch.cat([torch.zeros_like(values[:1]), values]).index_select(0, self.nodes.to(values.device))

    def to_tree(self, values: Tensor) -> Tensor:
        """Pick each node's value from the kernel's output, to get the shape (nodes, ...)."""
        return values.index_select(0, self.output_indices.to(values.device))


class TreeScan:
    """Runs convolutions and recurrences over one micro-batch's tree. All layers share it.

    If the tree has prompts, each call appends to `layout.carried` what a `StepScan` needs to continue them.
    """

    def __init__(self, layout: TreeLayout, device: torch.device) -> None:
        tree = self.tree = layout.tree
        self.layout, self._device = layout, device
        self._windows: dict[int, _Gathering] = {}
        self._levels: list[list[tuple[Tensor, int]]] = []
        """For each kernel call of each level, the parents of the call's runs and the runs' padded length."""
        last_nodes: list[int] = []
        padded = []
        for runs in _levels(tree, marks_ends=layout.prompts > 0):
            last_nodes += [run.nodes[-1] for run in runs]
            self._levels.append([])
            for call in _group_into_calls(runs):
                parents, length = torch.tensor([run.parent for run in call]), len(call[0].nodes)
                self._levels[-1].append((to_device(parents, device), length))
                padded += [np.pad(run.nodes, (0, length - len(run.nodes)), constant_values=_BLANK) for run in call]
        self._last_runs = [last_nodes.index(len(tree) + row) for row in range(layout.prompts)]
        """For each prompt, the index of the run that ends it, among the runs of all levels."""
        nodes = np.concatenate(padded)
        nodes[nodes >= len(tree)] = _BLANK
        self._runs = _Gathering.of(nodes, np.flatnonzero(nodes != _BLANK), device)

    def convolve(self, convolution: nn.Conv1d, states: Tensor) -> Tensor:
        """Apply a causal convolution along the tree, in one call. `states` and the result are (nodes, channels).

        The branches are laid end to end, each after as many of its ancestors as the convolution reaches.
        """
        reach = convolution.kernel_size[0] - 1
        if reach not in self._windows:
            blanks = np.full(reach, _BLANK)
            nodes, wanted = [], []
            for number, branch in enumerate(self.tree.branches, 1):
                nodes.append(np.append(blanks, branch.keys)[len(branch.ancestors) :])
                wanted.append(np.arange(branch.start, branch.stop) + reach * number)
            self._windows[reach] = _Gathering.of(np.concatenate(nodes), np.concatenate(wanted), self._device)
        if self.layout.prompts:
            ends = [np.append(np.full(reach, _BLANK), path)[-reach:] for path in self.tree.paths[: self.layout.prompts]]
            nodes_at_ends = to_device(torch.from_numpy(np.stack(ends) - _BLANK), states.device)
            self.layout.carried.append(nn.functional.pad(states, (0, 0, 1, 0))[nodes_at_ends])
        windows = self._windows[reach]
        return windows.to_tree(convolution(windows.from_tree(states).T[None])[0].T)

    def recur(self, kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
        """Run a recurrent kernel along the tree, level by level. The inputs and the result are (nodes, ...).

        A root starts from no state, and any other run from its parent's final state. Runs are padded with zeros, so an
        input of zeros must leave the kernel's state unchanged.
        """
        sizes = [len(parents) * length for calls in self._levels for parents, length in calls]
        pieces = zip(*(self._runs.from_tree(values).split(sizes) for values in inputs), strict=True)
        outputs: list[Tensor] = []
        states: Tensor | None = None
        all_states: list[Tensor] = []
        for calls in self._levels:
            needs_states, finals = self.layout.prompts > 0 or calls is not self._levels[-1], []
            for parents, length in calls:
                initial = None if states is None else states.index_select(0, parents.to(states.device))
                sequences = (values.unflatten(0, (-1, length)) for values in next(pieces))
                output, final = kernel(*sequences, initial_state=initial, output_final_state=needs_states)
                outputs.append(output.flatten(0, 1))
                finals.append(final)
            states = torch.cat(finals) if needs_states else None
            if self.layout.prompts and states is not None:
                all_states += states.unbind()
        if self.layout.prompts:
            self.layout.carried.append(torch.stack([all_states[run] for run in self._last_runs]))
        return self._runs.to_tree(torch.cat(outputs))


class StepScan:
    """Runs convolutions and recurrences for one new token of each answer, from what the answer's cursor carries."""

    def __init__(self, layout: Step) -> None:
        self.layout = layout
        self._done = 0
        """How many of the carried tensors have been brought up to date."""

    def convolve(self, convolution: nn.Conv1d, states: Tensor) -> Tensor:
        """Return the convolution's output at the new tokens. `states` and the result are (answers, channels)."""
        window = torch.cat([self._carried(), states[:, None]], 1)
        self._carry(window[:, 1:])
        return convolution(window.transpose(1, 2))[:, :, window.shape[1] - 1]

    def recur(self, kernel: Kernel, inputs: Sequence[Tensor]) -> Tensor:
        """Advance each answer's recurrence by one token. The inputs and the result are (answers, ...)."""
        sequences = (values[:, None] for values in inputs)
        output, states = kernel(*sequences, initial_state=self._carried(), output_final_state=True)
        self._carry(states)
        return output[:, 0]

    def _carried(self) -> Tensor:
        return torch.stack([cursor.carried[self._done] for cursor in self.layout.cursors])

    def _carry(self, values: Tensor) -> None:
        for cursor, value in zip(self.layout.cursors, values, strict=True):
            cursor.carried[self._done] = value
        self._done += 1


def _levels(tree: PrefixTree, marks_ends: bool) -> list[list[_Run]]:
    """Cut the tree into chains of nodes without a fork, and return these runs level by level.

    In each level, the longest run comes first. With `marks_ends`, each row ends in a blank node of its own, which is
    numbered after the tree's nodes. The run with that node then ends in the row's final state.
    """
    # A common stretch shorter than this is not worth a level, so each of its rows repeats it. The limit is lower for
    # short rows, so that the start-up comparison's rows also pass a state from one run to the next.
    least = min(_CHUNK, int(tree.depth.max()) // 8 + 1)
    leaves = [branch.keys for branch in tree.branches if tree.subtree_end[branch.stop - 1] == branch.stop]
    if marks_ends:
        leaves = sorted(
            (np.append(path, len(tree) + row) for row, path in enumerate(tree.paths)), key=np.ndarray.tolist
        )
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


def _group_into_calls(runs: list[_Run]) -> list[list[_Run]]:
    """Split chains of tree nodes into batches of similar length, so that a long one does not pad all the others."""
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

"""Divides the rows of a step among the ranks, and each rank's rows into forward passes.

The result depends only on the index, so every rank computes the same one without communication.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlm_finetune.data.index.row_index import NO_IMAGE

_WORTHWHILE_LOAD = 0.8
"""An image's rows are split between ranks only if that lowers the busiest rank's load below this share."""


@dataclass(frozen=True)
class RowCost:
    """Contains what the partition needs to know about one row."""

    number: int
    image: int
    """The number of the row's first image, or `NO_IMAGE`."""
    tokens: int
    prefix_tokens: int
    """The number of tokens up to the end of the first image."""
    prefix: int
    """A hash of those tokens and that image. A pass computes them once for all rows with the same hash."""
    branches: int = 1
    """The number of sequences that must stay in one pass, such as the two of a pair. None is longer than `tokens`."""
    shared: int = 0
    """The number of tokens that all branches begin with."""
    image_count: int = 0


class Group(NamedTuple):
    """Says how many answers an objective generates for each prompt, and how long each may be."""

    answers: int
    answer_tokens: int


@dataclass(frozen=True)
class PassLimits:
    """Describes the most rows and tokens that one forward pass may have, and how its tokens are counted."""

    rows: int | None = None
    tokens: int | None = None
    packed: bool = False
    shares_prefixes: bool = False
    mixes_image_and_text_rows: bool = True
    group: Group | None = None
    shares_images: bool = True
    """False if images are augmented, so that no two rows show the same pixels."""

    def cost(self, rows: Sequence[RowCost]) -> int:
        """Return the number of tokens that one pass over these rows computes.

        It can be too high, because text that rows share after their first image is counted for each row.
        """
        if not self.packed:
            return sum(row.branches for row in rows) * max(row.tokens for row in rows)
        if not self.shares_prefixes:
            return sum(row.branches * row.tokens for row in rows)
        total = sum(row.shared + row.branches * (row.tokens - row.shared) for row in rows)
        if not self.shares_images:
            return total
        distinct_prefixes = {row.prefix: row.prefix_tokens for row in rows}
        return total - sum(row.prefix_tokens for row in rows) + sum(distinct_prefixes.values())

    def allow(self, rows: Sequence[RowCost]) -> bool:
        """Return whether these rows fit into one pass."""
        # Under cross-attention, the text before a row's first image sees every image slot of its padded batch.
        if not self.mixes_image_and_text_rows and len({row.image_count for row in rows}) > 1:
            return False
        if self.rows and len(rows) > self.rows:
            return False
        return self.tokens is None or self.cost(rows) <= self.tokens


def partition(rows: Sequence[RowCost], ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """Return for each rank a list of passes, each a list of rows. A rank may get no pass."""
    return [_into_passes(groups, limits) for groups in _among_ranks(_by_image(rows), ranks, limits)]


def _by_image(rows: Sequence[RowCost]) -> list[list[RowCost]]:
    """Group the rows by their first image. A row without an image is a group of its own."""
    groups: dict[int, list[RowCost]] = {}
    for position, row in enumerate(rows):
        groups.setdefault(-1 - position if row.image == NO_IMAGE else row.image, []).append(row)
    return list(groups.values())


def _among_ranks(groups: list[list[RowCost]], ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """Divide groups of rows among the ranks, and return each rank's groups.

    A group is halved only if that makes the slowest rank clearly faster.
    """
    shares, slowest = _assign_greedily(groups, ranks, limits)
    for _ in range(ranks - 1):
        largest = max((group for group in groups if len(group) > 1), key=limits.cost, default=None)
        if largest is None:
            break
        half = len(largest) // 2
        groups = [group for group in groups if group is not largest] + [largest[:half], largest[half:]]
        split_shares, split_slowest = _assign_greedily(groups, ranks, limits)
        if split_slowest < _WORTHWHILE_LOAD * slowest:
            shares, slowest = split_shares, split_slowest
    return shares


def _assign_greedily(
    groups: list[list[RowCost]], ranks: int, limits: PassLimits
) -> tuple[list[list[list[RowCost]]], int]:
    """Give each group, the costliest first, to the least loaded rank. Return the shares and the highest load."""
    shares: list[list[list[RowCost]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for group in sorted(groups, key=limits.cost, reverse=True):
        rank = loads.index(min(loads))
        shares[rank].append(group)
        loads[rank] += limits.cost(group)
    return shares, max(loads)


def _into_passes(groups: list[list[RowCost]], limits: PassLimits) -> list[list[RowCost]]:
    """Pack one rank's groups into passes. A group is divided only if it does not fit into a pass alone."""
    passes: list[list[RowCost]] = []
    for group in groups:
        pieces = [group] if limits.allow(group) else [[row] for row in group]
        for piece in pieces:
            # The newest pass is tried first, because it has the rest of a divided group.
            with_room = next((rows for rows in reversed(passes) if limits.allow(rows + piece)), None)
            if with_room is None:
                passes.append(list(piece))
            else:
                with_room.extend(piece)
    return passes

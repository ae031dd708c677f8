"""Shares a step's rows out among ranks and forward passes. Every rank works out the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlm_finetune.data.index.row_index import NO_IMAGE


@dataclass(frozen=True)
class RowCost:
    number: int
    image: int
    tokens: int
    prefix_tokens: int
    """Up to the end of its first image."""
    prefix: int
    """A hash of those tokens and that image. A pass computes them once for all the rows that have it."""
    branches: int = 1
    """Sequences that stay together, each of at most `tokens`."""
    shared: int = 0
    """The tokens that they all begin with."""
    image_count: int = 0


class Group(NamedTuple):
    """What is drawn after each prompt."""

    answers: int
    answer_tokens: int


@dataclass(frozen=True)
class PassLimits:
    rows: int | None = None
    tokens: int | None = None
    packed: bool = False
    shares_prefixes: bool = False
    mixes_image_and_text_rows: bool = True
    group: Group | None = None

    def cost(self, rows: Sequence[RowCost]) -> int:
        """The tokens that one pass over these rows computes, or more: other text that they share counts each time."""
        if not self.packed:
            return sum(row.branches for row in rows) * max(row.tokens for row in rows)
        if not self.shares_prefixes:
            return sum(row.branches * row.tokens for row in rows)
        prefixes = {row.prefix: row.prefix_tokens for row in rows}
        trees = (row.shared + row.branches * (row.tokens - row.shared) - row.prefix_tokens for row in rows)
        return sum(trees) + sum(prefixes.values())

    def allow(self, rows: Sequence[RowCost]) -> bool:
        # Under cross-attention, the text before a row's first image sees every image slot of its padded batch.
        if not self.mixes_image_and_text_rows and len({row.image_count for row in rows}) > 1:
            return False
        return len(rows) <= (self.rows or len(rows)) and (self.tokens is None or self.cost(rows) <= self.tokens)


def partition(rows: Sequence[RowCost], ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """For each rank, its passes. A rank may have none."""
    return [_into_passes(groups, limits) for groups in _among_ranks(_by_image(rows), ranks, limits)]


def _by_image(rows: Sequence[RowCost]) -> list[list[RowCost]]:
    groups: dict[int, list[RowCost]] = {}
    for place, row in enumerate(rows):
        groups.setdefault(-1 - place if row.image == NO_IMAGE else row.image, []).append(row)
    return list(groups.values())


def _among_ranks(groups: list[list[RowCost]], ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """Keep an image's rows together, unless halving the largest group makes the slowest rank clearly faster."""
    shares, slowest = _deal(groups, ranks, limits)
    for _ in range(ranks - 1):
        largest = max((group for group in groups if len(group) > 1), key=limits.cost, default=None)
        if largest is None:
            break
        half = len(largest) // 2
        groups = [group for group in groups if group is not largest] + [largest[:half], largest[half:]]
        split_shares, split_slowest = _deal(groups, ranks, limits)
        if split_slowest < 0.8 * slowest:
            shares, slowest = split_shares, split_slowest
    return shares


def _deal(groups: list[list[RowCost]], ranks: int, limits: PassLimits) -> tuple[list[list[list[RowCost]]], int]:
    """The costliest group first, each to the rank with the least so far."""
    shares: list[list[list[RowCost]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for group in sorted(groups, key=limits.cost, reverse=True):
        rank = loads.index(min(loads))
        shares[rank].append(group)
        loads[rank] += limits.cost(group)
    return shares, max(loads)


def _into_passes(groups: list[list[RowCost]], limits: PassLimits) -> list[list[RowCost]]:
    passes: list[list[RowCost]] = []
    for group in groups:
        for piece in [group] if limits.allow(group) else [[row] for row in group]:
            # The newest pass first, which is where the rest of a divided group is.
            home = next((rows for rows in reversed(passes) if limits.allow(rows + piece)), None)
            if home is None:
                passes.append(list(piece))
            else:
                home.extend(piece)
    return passes

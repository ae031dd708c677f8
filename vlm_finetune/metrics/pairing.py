"""Pairs the items of an answer with those of its reference, where their order does not count."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def paired_agreement(found: Sequence[Item], expected: Sequence[Item], agreement: Callable[[Item, Item], int]) -> int:
    """Pair the items that agree most first, use each item once, and return the total agreement of the pairs."""
    candidates = [
        (agreement(found_item, expected_item), found_place, expected_place)
        for found_place, found_item in enumerate(found)
        for expected_place, expected_item in enumerate(expected)
    ]
    total, used_found, used_expected = 0, set[int](), set[int]()
    for count, found_place, expected_place in sorted(candidates, reverse=True):
        if found_place not in used_found and expected_place not in used_expected:
            total += count
            used_found.add(found_place)
            used_expected.add(expected_place)
    return total

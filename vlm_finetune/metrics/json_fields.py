"""Finds the JSON in an answer, and compares its fields with those of the reference."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vlm_finetune.metrics.text import composed, normalised

_CODE_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)

Structure = dict[str, Any] | list[Any]


def parse_structure(text: str) -> Structure | None:
    """Return the JSON object or array that the text is, or None.

    Numbers stay strings, as they were written, so 1.50 equals "1.50".
    """
    try:
        value = json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def structure_in(text: str) -> Structure | None:
    """Return the JSON object or array in an answer, or None. Chat models often put it in a Markdown code fence."""
    fenced = _CODE_FENCE.search(text)
    whole = parse_structure(text)
    return parse_structure(fenced[1]) if whole is None and fenced else whole


def canonical(value: Any) -> Any:
    """Return a copy of a JSON value in which all strings are normalised."""
    if isinstance(value, dict):
        return {composed(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return normalised(value) if isinstance(value, str) else value


def fields_of(value: Any, prefix: str = "", as_written: bool = False) -> dict[str, Any]:
    """Return the values of a JSON object by their dotted names, such as `address.city`.

    An array counts as one value. The values are normalised, unless `as_written` is set.
    """
    if not isinstance(value, dict):
        return {}
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = prefix + composed(key)
        nested = fields_of(item, f"{name}.", as_written)
        fields |= nested or {name: item if as_written else canonical(item)}
    return fields


def has_fields(value: Any) -> bool:
    """Return whether a JSON value is an object with a key, or an array that contains one."""
    return any(map(has_fields, value)) if isinstance(value, list) else bool(fields_of(value))


def leaf_f1(found: Structure | None, expected: Structure) -> tuple[int, int]:
    """Return the numerator and the denominator of the F1 score over the leaves of two JSON values.

    A leaf is a string, a number, a boolean, a null, or an empty object or array. Leaves that the answer invents lower
    the score as much as leaves that it lacks. `found` is None for an answer that is no JSON.
    """
    if found is None:
        return 0, _leaf_count(expected)
    return 2 * _equal_leaves(canonical(found), canonical(expected)), _leaf_count(found) + _leaf_count(expected)


def _leaf_count(value: Any) -> int:
    if isinstance(value, dict | list) and value:
        return sum(map(_leaf_count, value.values() if isinstance(value, dict) else value))
    return 1


def _equal_leaves(found: Any, expected: Any) -> int:
    """Count the leaves that two JSON values share.

    Items of arrays are paired by content, so a missing item shifts no other.
    """
    if expected and isinstance(expected, dict) and isinstance(found, dict):
        return sum(_equal_leaves(found[key], value) for key, value in expected.items() if key in found)
    if expected and isinstance(expected, list) and isinstance(found, list):
        return paired_agreement(found, expected, _equal_leaves)
    return int(found == expected)


def is_json(text: str) -> bool:
    """Tell whether the whole text is a JSON object or array."""
    return parse_structure(text) is not None


Item = TypeVar("Item")


def paired_agreement(found: Sequence[Item], expected: Sequence[Item], agreement: Callable[[Item, Item], int]) -> int:
    """Pair the items that agree most first, use each item once, and return the total agreement of the pairs."""
    candidates = [
        (agreement(found_item, expected_item), found_position, expected_position)
        for found_position, found_item in enumerate(found)
        for expected_position, expected_item in enumerate(expected)
    ]
    total, used_found, used_expected = 0, set[int](), set[int]()
    for count, found_position, expected_position in sorted(candidates, reverse=True):
        if found_position not in used_found and expected_position not in used_expected:
            total += count
            used_found.add(found_position)
            used_expected.add(expected_position)
    return total

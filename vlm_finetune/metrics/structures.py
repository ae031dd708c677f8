"""The JSON in an answer, and its fields."""

import json
import re
from typing import Any

from vlm_finetune.metrics.normalising import composed, normalised
from vlm_finetune.metrics.pairing import paired_agreement

_CODE_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)

Structure = dict[str, Any] | list[Any]


def parse_structure(text: str) -> Structure | None:
    """A JSON object or array. Its numbers stay as they were written, so 1.50 equals "1.50"."""
    try:
        value = json.loads(text, parse_float=str, parse_int=str)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def structure_in(text: str) -> Structure | None:
    """Also looks inside a Markdown code fence, where chat models like to put JSON."""
    fenced = _CODE_FENCE.search(text)
    whole = parse_structure(text)
    return parse_structure(fenced[1]) if whole is None and fenced else whole


def canonical(value: Any) -> Any:
    """A JSON value with its strings normalised."""
    if isinstance(value, dict):
        return {composed(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return normalised(value) if isinstance(value, str) else value


def fields_of(value: Any, prefix: str = "", as_written: bool = False) -> dict[str, Any]:
    """An object's values by dotted name. An array is one value."""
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
    """Count the leaves that both have. Items of arrays are paired by content, so a missing item shifts no other."""
    if expected and isinstance(expected, dict) and isinstance(found, dict):
        return sum(_equal_leaves(found[key], value) for key, value in expected.items() if key in found)
    if expected and isinstance(expected, list) and isinstance(found, list):
        return paired_agreement(found, expected, _equal_leaves)
    return int(found == expected)

"""Parses and writes JSON so that a number stays as it was typed: an answer of 1.50 does not become 1.5."""

import json
from collections import Counter
from typing import Any

from vlm_finetune.data.row import BadRow

MAX_NESTING = 100
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep, which is the limit."


class Number(str):
    """Represents a JSON number, kept as the text that the file has."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict. Raise BadRow if a key appears twice."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise BadRow(f"it has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice. Keep one.")
    return fields


DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=Number, object_pairs_hook=_object)


def parse(text: str) -> Any:
    """Parse JSON text, with a `Number` for each number. Raise BadRow if it is invalid or nested too deeply."""
    try:
        value = DECODER.decode(text)
        return value if text.count("[") + text.count("{") < MAX_NESTING else within_nesting(value)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.") from error
    except RecursionError as error:
        raise BadRow(TOO_DEEP) from error


def within_nesting(value: Any) -> Any:
    """Raise BadRow if a JSON value is nested more than `MAX_NESTING` levels deep, and otherwise return it."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]
        if not level:
            return value
    raise BadRow(TOO_DEEP)


def dump(value: Any) -> str:
    """Return a value as JSON text, spaced as by `json.dumps` and with no letter escaped.

    A value that JSON has no type for, such as a date, becomes text.
    """
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump(str(key))}: {dump(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dump, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)

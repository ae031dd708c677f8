"""Shows tool calls as text, whatever a model's own syntax is, and scores them."""

import json
from collections.abc import Sequence

from vlm_finetune.data.row import ToolCall
from vlm_finetune.metrics.json_fields import paired_agreement
from vlm_finetune.metrics.text import composed

CALL_LABELS = {"tool_name": "Right tools", "tool_arguments": "Arguments correct", "tool_choice": "Calls when it should"}

_Comparable = tuple[str, list[tuple[str, str]]]
"""A call's name and its sorted arguments. Each value is text that is equal for equal values."""


def calls_text(calls: Sequence[ToolCall]) -> str:
    """Return the JSON text in which reports show calls, and in which users' metrics get them."""
    named = (
        f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}' for call in calls
    )
    return '{"tool_calls": [' + ", ".join(named) + "]}"


def same_calls(first: Sequence[ToolCall], second: Sequence[ToolCall]) -> bool:
    """Return whether two turns make the same calls, in any order."""
    return _comparable(first) == _comparable(second)


def call_shares(calls: Sequence[ToolCall], reference: Sequence[ToolCall]) -> dict[str, tuple[float, float]]:
    """Return the numerator and the denominator of each score, for one row whose reference makes calls.

    Values count as a program would take them: 7.0 is 7, but "7" is not, and letter case matters.
    """
    found, expected = _comparable(calls), _comparable(reference)
    shares: dict[str, tuple[float, float]] = {
        "exact_match": (found == expected, 1),
        "tool_name": ([name for name, _ in found] == [name for name, _ in expected], 1),
    }
    if argument_count := sum(len(arguments) for _, arguments in expected):
        shares["tool_arguments"] = paired_agreement(found, expected, _equal_arguments), argument_count
    return shares


def _equal_arguments(first: _Comparable, second: _Comparable) -> int:
    """Count the arguments that two calls of the same tool have in common."""
    return len(set(first[1]) & set(second[1])) if first[0] == second[0] else 0


def _comparable(calls: Sequence[ToolCall]) -> list[_Comparable]:
    """Return the calls in a form in which the order of the calls and of their arguments makes no difference."""

    def arguments(call: ToolCall) -> list[tuple[str, str]]:
        values = json.loads(call.arguments, parse_float=_number)
        return sorted(
            (composed(key), composed(json.dumps(value, sort_keys=True, ensure_ascii=False)))
            for key, value in values.items()
        )

    return sorted((composed(call.name), arguments(call)) for call in calls)


def _number(text: str) -> float:
    """Parse a JSON number so that 7.0 becomes 7."""
    value = float(text)
    return int(value) if value.is_integer() else value

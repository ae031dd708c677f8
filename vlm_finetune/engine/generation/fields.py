"""Gives each field of a JSON answer a confidence: the probability of its own value's tokens."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from math import exp

_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s:,]*")


def field_confidence(text: str, token_ends: Sequence[int], log_probs: Sequence[float]) -> dict[str, float] | None:
    """Return the confidence of each field by its dotted name, or None if the text has no whole JSON object.

    Args:
        text: All that the model wrote. The object may follow reasoning, and may stand in a code fence.
        token_ends: For each token, the length of the text up to and with it.
        log_probs: For each token, its log-probability.
    """
    answer = text.rpartition("</think>")[2]
    opening = re.match(r"\s*(?:(?s:.*?)```(?:json)?\s*)??\{", answer)
    if not opening:
        return None
    start = len(text) - len(answer) + opening.end() - 1
    try:
        _DECODER.raw_decode(text, start)
        spans = dict(_value_spans(text, start, ""))
    except (ValueError, RecursionError):
        return None
    # A token with the first bytes of a character adds no text yet, and belongs to the character that follows.
    tokens = [
        (begin, max(end, begin + 1), log_prob)
        for begin, end, log_prob in zip([0, *token_ends], token_ends, log_probs, strict=False)
    ]
    return {
        name: min(exp(sum(log_prob for begin, end, log_prob in tokens if begin < stop and end > first)), 1.0)
        for name, (first, stop) in spans.items()
    }


def _value_spans(text: str, start: int, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield the dotted name and the characters of each field of the object at `start`. An array is one value."""
    position = _next_value(text, start + 1)
    while text[position] != "}":
        key, key_end = _DECODER.raw_decode(text, position)
        name, first = prefix + unicodedata.normalize("NFC", key), _next_value(text, key_end)
        value, stop = _DECODER.raw_decode(text, first)
        if value and isinstance(value, dict):
            yield from _value_spans(text, first, f"{name}.")
        else:  # only the token after a number says that the number ends there
            yield name, (first, stop + text[stop - 1].isdecimal())
        position = _next_value(text, stop)


def _next_value(text: str, position: int) -> int:
    between = _BETWEEN_VALUES.match(text, position)
    assert between, "the pattern also matches no characters"
    return between.end()

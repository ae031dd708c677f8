"""Defines the reward that both sides of the GRPO benchmark use.

The answers of a group rarely get equal rewards from it, so our side gains little from skipping such groups.
"""

from difflib import SequenceMatcher
from typing import Any


def likeness(completions: list[list[dict[str, str]]], reference: list[str], **_: Any) -> list[float]:
    """Return how similar each answer's characters are to its reference's, from 0 to 1."""
    texts = (turns[0]["content"].strip().lower() for turns in completions)
    return [SequenceMatcher(None, text, right.lower()).ratio() for text, right in zip(texts, reference, strict=True)]

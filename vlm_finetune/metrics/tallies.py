"""Defines the scores' names and formats, and the tally, which is each row's numerator and denominator.

Most scores are the ratio of two sums over the rows.
"""

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.metrics.tool_calls import CALL_LABELS

Tally = NDArray[np.float64]
"""An array of shape [rows, 2], with what each row adds to a score's numerator and to its denominator.

A row to which the score does not apply has two zeros.
"""
Share = tuple[float, float]
"""One row of a tally: a numerator and a denominator."""

FIELD = "field:"
_USUAL_LABELS = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "anls": "ANLS",
    "cer": "Character error rate",
    "wer": "Word error rate",
    "chrf": "chrF",
    "json_valid": "Parses as JSON",
    "json_fields": "Field F1",
}
LABELS = {
    **_USUAL_LABELS,
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "calibration_error": "Calibration error",
    "option_letter": "Right option",
    "relaxed_accuracy": "Relaxed accuracy",
    "vqa_accuracy": "VQA accuracy",
    "prefers_chosen": "Prefers chosen",
    "map50": "mAP@0.5",
    "map50_95": "mAP@0.5:0.95",
    "box_precision": "Box precision",
    "box_recall": "Box recall",
    "box_f1": "Box F1 of an image",
    **CALL_LABELS,
}


def is_built_in(name: str) -> bool:
    """Tell whether a score is one of ours, and not a user's metric or the reward."""
    return name in LABELS or name.startswith(FIELD)


def is_reserved(name: str) -> bool:
    """Tell whether a user's metric may never have this name.

    The names of the scores that only some tasks get, such as those of boxes or choices, are free on other rows.
    """
    return name in _USUAL_LABELS or name.startswith(FIELD)


def label(name: str) -> str:
    """Return the name under which reports show a score."""
    return f"Field {name.removeprefix(FIELD)}" if name.startswith(FIELD) else LABELS.get(name, name)


def is_share(name: str) -> bool:
    """Tell whether a score is shown as a percentage."""
    return is_built_in(name) and name != "loss"


def formatted(name: str, value: float) -> str:
    """Return a score's value as reports show it."""
    return format(value, ".1%" if is_share(name) else ".3f")


def formatted_difference(name: str, value: float) -> str:
    """Return the difference between two values of a score, with its sign. Percentages differ by points."""
    return f"{100 * value:+.1f}" if is_share(name) else f"{value:+.3f}"


def ratio(tally: Tally) -> float:
    """Return a score over all rows: the sum of the numerators divided by the sum of the denominators."""
    numerator, denominator = tally.sum(axis=0)
    return float(numerator / denominator)


def values_by_row(tally: Tally) -> list[float | None]:
    """Return each row's own value of a score, or None where the score does not apply to it."""
    return [numerator / denominator if denominator else None for numerator, denominator in tally.tolist()]

"""Finds, for each JSON field, the confidence from which its values can be accepted at a chosen error rate."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from itertools import count
from math import ceil

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.metrics.outputs import Scored
from vlm_finetune.metrics.tallies import FIELD

_RULE_OF_THREE = 3
"""After n cases without an error, the error rate is below 3 / n, with 95% confidence."""


def round_threshold(confidences: NDArray[np.float64], lowest_kept: float) -> float:
    """Return a number with few digits that keeps exactly the confidences from `lowest_kept` on."""
    highest_dropped = confidences[confidences < lowest_kept].max(initial=-1)
    rounded = (float(Context(digits, ROUND_FLOOR).create_decimal(str(lowest_kept))) for digits in count(3))
    return next(value for value in rounded if value > highest_dropped)


@dataclass(frozen=True)
class AcceptedField:
    """Says how many values of one field can be accepted without a person's check."""

    field: str
    rows: int
    """The number of rows whose reference or answer has the field."""
    accepted: int
    wrong: int
    """How many of the accepted values are wrong."""
    threshold: float | None
    """The lowest confidence that is accepted. It is None if no threshold reaches the error rate."""
    rows_needed: int
    """With fewer accepted values than this, even a threshold without errors may be over the error rate on new rows."""

    def cells(self) -> dict[str, str]:
        """Return the texts of one table row, by their column titles."""
        is_too_few = (self.accepted or self.rows) < self.rows_needed
        return {
            "Field": self.field,
            "Accepted": f"{self.accepted:,} of {self.rows:,}",
            "Wrong": f"{self.wrong:,}",
            "Confidence from": "n/a" if self.threshold is None else repr(self.threshold),
            "Note": f"too few rows to tell: {self.rows_needed:,} must be accepted" if is_too_few else "",
        }


def accepted_fields(model: Scored, max_error: float) -> list[AcceptedField]:
    """Return, for each scored field, the lowest threshold at which at most `max_error` of the values are wrong.

    A value that the reference lacks is wrong. A field that the answer lacks is never accepted.
    """
    found = []
    for name, tally in model.tallies.items():
        if not name.startswith(FIELD):
            continue
        field = name.removeprefix(FIELD)
        answers = {position: model.outputs.answers[position].field_confidence or {} for position in model.asked}
        given = [position for position, fields in answers.items() if field in fields]
        confidences, is_wrong = np.array([answers[position][field] for position in given]), tally[given, 0] == 0
        rows = len({*given, *np.flatnonzero(tally[:, 1]).tolist()})
        safe = (level for level in np.unique(confidences) if is_wrong[confidences >= level].mean() <= max_error)
        lowest = next(safe, np.inf)
        kept = confidences >= lowest
        threshold = round_threshold(confidences, float(lowest)) if kept.any() else None
        needed = ceil(_RULE_OF_THREE / max_error)
        found.append(AcceptedField(field, rows, int(kept.sum()), int(is_wrong[kept].sum()), threshold, needed))
    return found

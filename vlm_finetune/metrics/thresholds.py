"""Finds, for each JSON field, the confidence from which its values can be accepted at a chosen error rate."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from itertools import count
from math import sqrt

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.metrics.outputs import Scored
from vlm_finetune.metrics.tallies import FIELD

_Z = 1.96


def error_bound(wrong: int, count: int) -> float:
    """Return the upper end of Wilson's 95% interval for an error rate. It is 1 if there are no cases."""
    spread = _Z * sqrt(wrong * (count - wrong) / max(count, 1) + _Z**2 / 4)
    return (wrong + _Z**2 / 2 + spread) / (count + _Z**2)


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
    error_bound: float
    """The highest error rate that the accepted values of new rows are likely to have."""
    too_few_rows: bool
    """Whether the rows are too few to tell if the chosen error rate holds on new rows."""

    def cells(self) -> dict[str, str]:
        """Return the texts of one table row, by their column titles."""
        return {
            "Field": self.field,
            "Accepted": f"{self.accepted:,} of {self.rows:,}",
            "Wrong": f"{self.wrong:,}",
            "Confidence from": "n/a" if self.threshold is None else repr(self.threshold),
            "Error rate up to": f"{self.error_bound:.1%}" if self.accepted else "n/a",
            "Note": "too few rows to tell" if self.too_few_rows else "",
        }


def _accepted(
    field: str, rows: int, confidences: NDArray[np.float64], is_wrong: NDArray[np.bool_], max_error: float
) -> AcceptedField:
    """Return the threshold for one field, from the confidence of each value and whether it is wrong."""
    counts = {
        level: (int(is_wrong[confidences >= level].sum()), int((confidences >= level).sum()))
        for level in np.unique(confidences).tolist()
    }
    safe = [level for level, (wrong, kept) in counts.items() if error_bound(wrong, kept) <= max_error]
    met_here = [level for level, (wrong, kept) in counts.items() if wrong / kept <= max_error]
    if not met_here:
        return AcceptedField(field, rows, 0, 0, None, 1.0, too_few_rows=error_bound(0, rows) > max_error)
    lowest = min(safe or met_here)
    (wrong, kept), threshold = counts[lowest], round_threshold(confidences, lowest)
    return AcceptedField(field, rows, kept, wrong, threshold, error_bound(wrong, kept), too_few_rows=not safe)


def accepted_fields(model: Scored, max_error: float) -> list[AcceptedField]:
    """Return, for each scored field, the lowest threshold whose `error_bound` is at most `max_error`.

    If there is none, take the lowest that meets `max_error` on these rows alone, and mark the rows as too few. A value
    that the reference lacks is wrong. A field that the answer lacks is never accepted.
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
        found.append(_accepted(field, rows, confidences, is_wrong, max_error))
    return found

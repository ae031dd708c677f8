"""Scores answers that were chosen from a closed set: by macro F1, and by the calibration of their probabilities."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

CHOICE_SCORES = ("macro_f1", "calibration_error")
_BINS = 10


class ChoiceScores:
    """Computes the scores of choices that are not defined for a single row.

    Args:
        chosen: For each row's position: the class of its reference, that of the chosen answer, and that answer's
            probability. The two classes must be equal if the answer is right.
    """

    def __init__(self, chosen: Mapping[int, tuple[str, str, float]]) -> None:
        self._positions = np.array(list(chosen), dtype=int)
        texts = [text for reference, answer, _ in chosen.values() for text in (reference, answer)]
        classes, numbers = np.unique(np.array(texts, dtype=str), return_inverse=True)
        self._class_count, self._references, self._answers = len(classes), numbers[::2], numbers[1::2]
        self._confidences = np.array([confidence for _, _, confidence in chosen.values()])
        self.scores = dict(zip(CHOICE_SCORES, self._of(np.ones(len(chosen))), strict=True)) if chosen else {}

    def weighted(self, weights: NDArray[np.float64]) -> tuple[float, float]:
        """Return the scores of a bootstrap draw, which counts the row at each position this many times."""
        return self._of(weights[self._positions])

    def _of(self, weights: NDArray[np.float64]) -> tuple[float, float]:
        """Return the mean F1 of the classes that occur, and the expected calibration error over bins of equal width."""
        if not weights.any():
            return np.nan, np.nan
        is_right = self._references == self._answers
        hits, labelled, answered = (
            np.bincount(classes, counts, self._class_count)
            for classes, counts in (
                (self._answers, weights * is_right),
                (self._references, weights),
                (self._answers, weights),
            )
        )
        occurs = labelled + answered > 0
        bins = np.minimum(self._confidences * _BINS, _BINS - 1).astype(int)
        gaps = np.bincount(bins, weights * (self._confidences - is_right))
        return float((2 * hits[occurs] / (labelled + answered)[occurs]).mean()), float(abs(gaps).sum() / weights.sum())

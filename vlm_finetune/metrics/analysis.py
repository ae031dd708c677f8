"""Looks deeper into one model's answers: what it confuses, how its confidence helps, and which labels may be wrong."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.json_fields import parse_structure
from vlm_finetune.metrics.outputs import Scored
from vlm_finetune.metrics.references import references_of, right_answers
from vlm_finetune.metrics.score import SHORT_ANSWER_WORDS, same_reply
from vlm_finetune.metrics.tallies import formatted, label, ratio
from vlm_finetune.metrics.text import normalised, word_count
from vlm_finetune.metrics.thresholds import round_threshold

MAX_CLASSES = 30
MIN_CLASS_SHARE = 0.01
MIN_COVERED_SHARE = 1 / 3


@dataclass(frozen=True)
class Confusion:
    """Represents a confusion matrix over short answers that occur in many rows, such as class names."""

    labels: list[str]
    """The labels, with the most common one first. Each has its most common spelling."""
    cells: dict[int, tuple[int, int]]
    """For each row, the numbers of its reference and its answer in `labels`. `len(labels)` means any other answer."""

    @property
    def counts(self) -> list[list[int]]:
        """Return the matrix, with a row for each label.

        The last column counts the answers that are none of the labels.
        """
        found, size = Counter(self.cells.values()), len(self.labels)
        return [[found[reference, answer] for answer in range(size + 1)] for reference in range(size)]


def confusion(model: Scored) -> Confusion | None:
    """Return the confusion matrix of a model's answers, or None if too few references are short and recurring."""
    spellings: dict[str, Counter[str]] = {}
    classes = {}
    for position, row in model.asked.items():
        text = right_answers(row)[0]
        if word_count(text) <= SHORT_ANSWER_WORDS and parse_structure(text) is None:
            classes[position] = normalised(text)
            spellings.setdefault(classes[position], Counter())[text] += 1
    least = max(2, MIN_CLASS_SHARE * len(model.asked))
    common = [name for name, count in Counter(classes.values()).most_common(MAX_CLASSES) if count >= least]
    numbers, cells = {name: number for number, name in enumerate(common)}, {}
    for position, name in classes.items():
        if name in numbers:  # any accepted answer is on the diagonal
            answer = name if model.is_right(position) else normalised(model.replies[position].shown)
            cells[position] = numbers[name], numbers.get(answer, len(numbers))
    if len(common) < 2 or len(cells) < MIN_COVERED_SHARE * len(model.asked):
        return None
    return Confusion([spellings[name].most_common(1)[0][0] for name in common], cells)


_THRESHOLDS = 10
_AS_ACCURACY = {"exact_match", "accuracy"}


@dataclass(frozen=True)
class Kept:
    """Contains the scores of the answers whose confidence reaches a threshold."""

    threshold: float
    """The answers with this confidence or more are kept."""
    rows: int
    share: float
    accuracy: float
    """The share of the kept answers that are wholly right."""
    scores: dict[str, float | None]
    """The leading score, unless that is exact match. Its value is None if it applies to none of the kept rows."""

    def cells(self) -> dict[str, str]:
        """Return the texts of one table row, by their column titles."""
        others = {
            label(name): "n/a" if value is None else formatted(name, value) for name, value in self.scores.items()
        }
        shown = {"Kept": f"{self.share:.0%}", "Answers": f"{self.rows:,}", "Confidence from": repr(self.threshold)}
        return shown | {"Accuracy": f"{self.accuracy:.1%}"} | others


def kept_by_confidence(model: Scored) -> list[Kept]:
    """Return the scores at up to ten thresholds, which keep from about a tenth of the answers to all of them.

    Answers with equal confidence stay together, because no threshold can separate them.
    """
    if not model.asked:
        return []
    positions = np.array(list(model.asked))
    confidences = np.array([model.outputs.answers[position].confidence for position in model.asked])
    ends = -(-np.arange(1, _THRESHOLDS + 1) * len(positions) // _THRESHOLDS)  # each tenth, rounded up
    others = {name: model.tallies[name] for name in model.leading[:1] if name in model.tallies.keys() - _AS_ACCURACY}
    found = []
    for threshold in dict.fromkeys(np.sort(confidences)[::-1][ends - 1].tolist()):
        kept = positions[confidences >= threshold]
        scores = {name: ratio(tally[kept]) if tally[kept, 1].any() else None for name, tally in others.items()}
        accuracy = sum(map(model.is_right, kept.tolist())) / len(kept)
        found.append(
            Kept(round_threshold(confidences, threshold), len(kept), len(kept) / len(positions), accuracy, scores)
        )
    return found


def disagreement(model: Scored, position: int) -> float:
    """Return a number from 0 to 1 that is high where the model rejects a row's label and is sure of another answer.

    The loss would be a worse measure: it is high for every long or rare label, even if the model has no better answer.
    """
    outputs = model.outputs
    is_wrong = position in model.asked and not model.is_right(position)
    doubt = outputs.doubts.get(position)  # a server gives none
    return doubt * outputs.answers[position].confidence if is_wrong and doubt else 0.0


def suspect_labels(model: Scored) -> list[dict[str, Any]]:
    """Return an entry for every scored row, sorted so that the label that is most likely wrong comes first."""
    ranked = sorted(
        model.asked, key=lambda position: (-disagreement(model, position), -model.by_row[position].get("loss", 0))
    )
    return [
        {
            "row": model.asked[position].location,
            "question": model.asked[position].question,
            "reference": right_answers(model.asked[position])[0],
            "tuned": model.replies[position].shown,
            "tuned_cut": model.is_cut(position),
            "disagreement": disagreement(model, position),
        }
        for position in ranked
    ]


def conflicts(asked: Mapping[int, Row]) -> list[list[int]]:
    """Return the positions of each group of rows that have the same input, but answers that contradict each other."""
    groups: dict[str, list[int]] = {}
    for position, row in asked.items():
        turns = [(turn.role, [getattr(part, "digest", part) for part in turn.parts]) for turn in row.prompt]
        groups.setdefault(repr(turns), []).append(position)

    def differ(positions: list[int]) -> bool:
        distinct = dict.fromkeys(tuple(references_of(asked[position])) for position in positions)
        return any(not any(same_reply(*both) for both in product(*pair)) for pair in combinations(distinct, 2))

    return list(filter(differ, groups.values()))

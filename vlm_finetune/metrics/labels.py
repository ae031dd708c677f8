"""The labels that may be wrong: those that the model disagrees with, and those that contradict each other."""

from collections.abc import Mapping
from itertools import combinations, product
from typing import Any

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.references import references_of, right_answers
from vlm_finetune.metrics.scoring import Scored
from vlm_finetune.metrics.tallies import same_reply


def disagreement(model: Scored, place: int) -> float:
    """From 0 to 1: high where the model rejects the label and is sure of another answer. The loss would put every
    long or rare label first, though the model knows no better."""
    outputs = model.outputs
    is_wrong = place in model.asked and not model.is_right(place)
    return outputs.doubts.get(place, 0.0) * outputs.answers[place].confidence if is_wrong else 0.0


def suspect_labels(model: Scored) -> list[dict[str, Any]]:
    """Every row, the most suspect first."""
    ranked = sorted(model.asked, key=lambda place: (-disagreement(model, place), -model.by_row[place].get("loss", 0)))
    return [
        {
            "row": model.asked[place].location,
            "question": model.asked[place].question,
            "reference": right_answers(model.asked[place])[0],
            "tuned": model.replies[place].shown,
            "tuned_cut": model.is_cut(place),
            "disagreement": disagreement(model, place),
        }
        for place in ranked
    ]


def conflicts(asked: Mapping[int, Row]) -> list[list[int]]:
    """The places of rows with one input, where two of them accept no answer in common."""
    groups: dict[str, list[int]] = {}
    for place, row in asked.items():
        turns = [(turn.role, [getattr(part, "digest", part) for part in turn.parts]) for turn in row.prompt]
        groups.setdefault(repr(turns), []).append(place)

    def differ(places: list[int]) -> bool:
        distinct = dict.fromkeys(tuple(references_of(asked[place])) for place in places)
        return any(not any(same_reply(*both) for both in product(*pair)) for pair in combinations(distinct, 2))

    return list(filter(differ, groups.values()))

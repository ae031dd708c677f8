"""One model's scores, row by row, and two models' scores side by side."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.linked_rows import group_key
from vlm_finetune.data.row import Row
from vlm_finetune.metrics.answers import AnswerScores, score_answers
from vlm_finetune.metrics.detection import BOX_SCORES, ROW_SCORE, Detections, labelled_boxes
from vlm_finetune.metrics.intervals import Interval, percentile_interval, resampled_weights
from vlm_finetune.metrics.looping import loops
from vlm_finetune.metrics.outputs import Outputs
from vlm_finetune.metrics.references import right_answers, scorable
from vlm_finetune.metrics.replies import Reply, reply_of
from vlm_finetune.metrics.tallies import (
    Tally,
    formatted,
    formatted_difference,
    is_built_in,
    is_share,
    label,
    ratio,
    same_reply,
    values_by_row,
)

PREFERENCE, REWARD = "prefers_chosen", "reward"
NO_INTERVAL = "no interval"


@dataclass(frozen=True)
class Scored:
    """One model's outputs, with their scores."""

    rows: list[Row]
    answered: dict[int, Row]
    """By place, the rows that got an answer, each up to its reference if it has one."""
    outputs: Outputs
    built_in: AnswerScores
    tallies: dict[str, Tally]
    """The built-in ones, the loss, and the user's. A row to which a score does not apply adds nothing to it."""

    @classmethod
    def of(cls, rows: list[Row], outputs: Outputs) -> Self:
        def tally_of(values: Mapping[int, float]) -> Tally:
            return np.array([(values.get(place, 0), place in values) for place in range(len(rows))], dtype=np.float64)

        asked = scorable(rows)
        as_asked = [asked.get(place, row) for place, row in enumerate(rows)]
        built_in = score_answers(as_asked, {place: outputs.answers[place] for place in asked})
        tallies = {"loss": outputs.loss, PREFERENCE: tally_of(outputs.preferences), REWARD: tally_of(outputs.rewards)}
        tallies |= built_in.tallies
        for name in next(iter(outputs.metrics.values()), {}):
            tallies[name] = tally_of({place: values[name] for place, values in outputs.metrics.items()})
        answered = {place: as_asked[place] for place in sorted(outputs.answers)}
        return cls(rows, answered, outputs, built_in, {name: own for name, own in tallies.items() if own[:, 1].any()})

    @property
    def asked(self) -> dict[int, Row]:
        """By place, the rows whose answer is scored against a reference."""
        return self.built_in.scored_rows

    @property
    def detections(self) -> Detections:
        return self.built_in.detections

    @cached_property
    def replies(self) -> dict[int, Reply]:
        """By place, what is scored of each answer."""
        return {place: reply_of(answer) for place, answer in self.outputs.answers.items()}

    @cached_property
    def totals(self) -> dict[str, float]:
        """Every score over all rows, by name."""
        return {name: ratio(tally) for name, tally in self.tallies.items()} | self.detections.scores

    @cached_property
    def leading(self) -> list[str]:
        """The scores that suit these rows, the most telling first."""
        of_objective = [PREFERENCE] * bool(self.outputs.preferences) + [REWARD] * bool(self.outputs.rewards)
        return of_objective + (self.built_in.leading or ["loss"] * ("loss" in self.tallies))

    def row_score_name(self, name: str) -> str:
        """Return the score that stands for this one in a single row. A row has no mAP, but it has a box F1."""
        return ROW_SCORE if name in self.detections.scores else name

    def row_weights(self, name: str) -> NDArray[np.float64]:
        """Return what each row adds to a score's denominator. It is 0 where the score does not apply."""
        return self.tallies[self.row_score_name(name)][:, 1]

    def resampled(self, groups: Sequence[str]) -> dict[str, NDArray[np.float64]]:
        """Return each score's values in the bootstrap draws. The same groups always give the same draws."""
        columns = np.concatenate(list(self.tallies.values()), axis=1)
        sums, of_boxes = [], []
        for weights in resampled_weights(groups):
            sums.append(weights @ columns)
            if self.detections.scores:
                of_boxes.append(self.detections.weighted(weights))
        by_column = np.transpose(sums)
        with np.errstate(invalid="ignore"):  # a draw may have no row to which a score applies
            draws = dict(zip(self.tallies, by_column[::2] / by_column[1::2], strict=True))
        return draws | (dict(zip(BOX_SCORES, np.transpose(of_boxes), strict=True)) if of_boxes else {})

    @cached_property
    def by_row(self) -> list[dict[str, float]]:
        """The scores that apply to each row, its loss among them."""
        found: list[dict[str, float]] = [{} for _ in self.rows]
        for name, tally in self.tallies.items():
            for own, value in zip(found, values_by_row(tally), strict=True):
                if value is not None:
                    own[name] = value
        return found

    @cached_property
    def looping(self) -> set[int]:
        """Places. An answer may repeat itself where a reference does."""
        repeating = (place for place, reply in self.replies.items() if loops(reply.shown))
        return {place for place in repeating if not any(map(loops, right_answers(self.answered[place])))}

    @property
    def cut(self) -> int:
        return sum(map(self.is_cut, self.answered))

    def is_cut(self, place: int) -> bool:
        """Return whether the token limit ended this answer."""
        return not self.outputs.answers[place].finished

    def is_right(self, place: int) -> bool:
        return self.built_in.is_right(place)

    def answer_json(self, place: int, with_confidence: bool) -> dict[str, Any]:
        answer, scores = self.outputs.answers[place], dict(self.by_row[place])
        loss = scores.pop("loss", None)
        found = {"answer": self.replies[place].shown, "cut": self.is_cut(place), "loops": place in self.looping}
        if place in self.detections.found:
            found["boxes"] = [box.to_json() for box in self.detections.found[place]]
        return found | {"scores": scores, "loss": loss} | ({"confidence": answer.confidence} if with_confidence else {})


@dataclass(frozen=True)
class Score:
    """Of two models on the same rows. Between two runs, `base` is the one that the other is measured against."""

    name: str
    base: float
    tuned: float
    difference: float
    interval: Interval | None
    """Of the difference."""
    tuned_interval: Interval | None
    groups: int
    """The number of independent groups among the rows to which it applies. With too few, both intervals are None."""

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return NO_INTERVAL
        if self.interval[0] <= 0 <= self.interval[1]:
            return "unclear"
        if not is_built_in(self.name):  # only its author knows which way is better
            return "lower" if self.difference < 0 else "higher"
        return "better" if (self.difference < 0) == (self.name in LOWER_IS_BETTER) else "worse"

    def cells(self) -> list[str]:
        ends = [formatted_difference(self.name, end) for end in self.interval or []]
        difference = formatted_difference(self.name, self.difference) + " points" * is_share(self.name)
        values = [formatted(self.name, self.base), formatted(self.name, self.tuned)]
        return [label(self.name), *values, difference, " to ".join(ends) or "n/a"]


def paired_scores(base: Scored, tuned: Scored) -> list[Score]:
    """Return the scores that two models can be compared by, with paired intervals. The leading ones come first."""
    names = [name for name in dict.fromkeys([*tuned.leading, *tuned.totals]) if _is_comparable(name, base, tuned)]
    if not names:
        return []
    groups = [group_key(row) for row in tuned.rows]
    after = tuned.resampled(groups)
    before = after if base is tuned else base.resampled(groups)
    scores = []
    for name in names:
        group_count = len({groups[place] for place in np.flatnonzero(tuned.row_weights(name))})
        score = Score(
            name,
            base=base.totals[name],
            tuned=tuned.totals[name],
            difference=tuned.totals[name] - base.totals[name],
            interval=percentile_interval(after[name] - before[name], group_count),
            tuned_interval=percentile_interval(after[name], group_count),
            groups=group_count,
        )
        scores.append(score)
    return scores


def _is_comparable(name: str, base: Scored, tuned: Scored) -> bool:
    """Both models must have the score on the same rows. Losses must also be over the same tokens."""
    if name not in base.totals or name not in tuned.totals:
        return False
    before, after = base.row_weights(name), tuned.row_weights(name)
    return np.array_equal(before, after) if name == "loss" else np.array_equal(before > 0, after > 0)


def has_changed(models: Sequence[Scored], place: int) -> bool:
    """Whether the models' answers differ in more than exact match overlooks."""
    first, *others = (model.replies[place] for model in models)
    return len({model.is_right(place) for model in models}) > 1 or not all(same_reply(each, first) for each in others)


def seen_in_training(rows: Sequence[Row], seen_locations: Collection[str] | None) -> list[bool] | None:
    """Return for each row whether it is among those that training has seen, or None if that is unknown."""
    return None if seen_locations is None else [row.location in seen_locations for row in rows]


def row_json(row: Row) -> dict[str, Any]:
    """Of a row that was asked."""
    paths = [image.path + (f"#page={image.page}" if image.page else "") for image in row.images]
    asked: dict[str, Any] = {
        "row": row.location,
        "question": row.question,
        "image": next(iter(paths), None),
        "images": paths,
    }
    if row.dataset:
        asked["dataset"] = row.dataset
    if (boxes := labelled_boxes(row)) is not None:
        asked["reference_boxes"] = [box.to_json() for box in boxes]
    return asked | {"reference": next(iter(right_answers(row)), None), "accepted": right_answers(row)}

"""Defines what a model produced for a list of rows, scores it, and pairs the scores of two models."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.linked_rows import group_key, positions_by_dataset
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.metrics.choice_scores import CHOICE_SCORES
from vlm_finetune.metrics.detection import BOX_SCORES, ROW_SCORE, Detections, labelled_boxes
from vlm_finetune.metrics.intervals import Interval, percentile_interval, resampled_weights
from vlm_finetune.metrics.references import Reply, reply_of, right_answers, scorable
from vlm_finetune.metrics.score import AnswerScores, same_reply, score_answers
from vlm_finetune.metrics.tallies import (
    Tally,
    formatted,
    formatted_difference,
    is_built_in,
    is_share,
    label,
    ratio,
    values_by_row,
)
from vlm_finetune.metrics.text import loops


@dataclass(frozen=True)
class Outputs:
    """Contains what one model produced for a list of rows, before it is scored.

    A row is known by its position in the list.
    """

    answers: dict[int, Generation]
    """The generated answers, with their tool calls parsed. A row of plain text asks nothing, and has no answer."""
    loss: Tally
    doubts: dict[int, float] = field(default_factory=dict)
    """For each row, the largest gap in probability between the model's likeliest token and the reference's token."""
    preferences: dict[int, bool] = field(default_factory=dict)
    """For each pair, whether the model finds the chosen answer more likely than the rejected one."""
    rewards: dict[int, float] = field(default_factory=dict)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """For each row, the values of the user's metrics, by name."""


CONSTANT, SWAPPED = "constant", "swapped_images"
CONTROL_TITLES = {CONSTANT: "Constant", SWAPPED: "Swapped images"}


@dataclass(frozen=True)
class PairedOutputs:
    """Contains the outputs of the base model and of the tuned model for the same rows."""

    rows: list[Row]
    base: Outputs
    tuned: Outputs
    max_new_tokens: int
    chosen: str | None = None
    """The score that the user has chosen to lead."""
    controls: dict[str, Outputs] = field(default_factory=dict)
    """The answers that show what a score is worth: the best constant ones, and those with the images swapped."""
    missing_controls: dict[str, str] = field(default_factory=dict)
    """For a control that these rows could have but do not, the reason."""
    has_base: bool = True
    """False for a model that we did not tune, such as a server's. `base` then repeats `tuned`, and is not shown."""

    def without(self, control: str, reason: str) -> Self:
        """Return the outputs with the reason why a control is missing."""
        return replace(self, missing_controls=self.missing_controls | {control: reason})

    def mapped(self, change: Callable[[Outputs], Outputs]) -> Self:
        """Return the outputs after `change` has been applied to those of both models and of each control."""
        base, tuned = change(self.base), change(self.tuned)
        controls = {name: change(outputs) for name, outputs in self.controls.items()}
        return replace(self, base=base, tuned=tuned, controls=controls)


def by_dataset(comparison: PairedOutputs) -> dict[str, PairedOutputs]:
    """Split the outputs by the dataset of each row. The result is empty unless the rows are from a run's mix."""
    return {
        name: replace(
            comparison.mapped(partial(outputs_at, positions=positions)),
            rows=[comparison.rows[position] for position in positions],
        )
        for name, positions in positions_by_dataset(comparison.rows).items()
    }


def outputs_at(outputs: Outputs, positions: list[int]) -> Outputs:
    """Return the outputs of the rows at these positions, numbered from 0 again."""

    def selected(values: Any) -> Any:
        # Each field is an array over the rows, or a dict by position.
        if isinstance(values, Mapping):
            return {new: values[old] for new, old in enumerate(positions) if old in values}
        return values[positions]

    return Outputs(**{name: selected(values) for name, values in vars(outputs).items()})


PREFERENCE, REWARD = "prefers_chosen", "reward"
NO_INTERVAL = "no interval"


@dataclass(frozen=True)
class Scored:
    """Contains one model's outputs for a list of rows, together with their scores."""

    rows: list[Row]
    answered: dict[int, Row]
    """The rows that got an answer, by position. Each one ends with its reference, if it has one."""
    outputs: Outputs
    built_in: AnswerScores
    tallies: dict[str, Tally]
    """The tallies of the built-in scores, of the loss and of the user's metrics, by name."""
    chosen: str | None = None
    """The score that the user has chosen to lead. It does so if it applies to these rows."""

    @classmethod
    def of(cls, rows: list[Row], outputs: Outputs, chosen: str | None = None) -> Self:
        """Score the outputs. A score that applies to none of the rows is left out."""

        def tally_of(values: Mapping[int, float]) -> Tally:
            return np.array(
                [(values.get(position, 0), position in values) for position in range(len(rows))], dtype=np.float64
            )

        asked = scorable(rows)
        as_asked = [asked.get(position, row) for position, row in enumerate(rows)]
        built_in = score_answers(as_asked, {position: outputs.answers[position] for position in asked})
        tallies = {"loss": outputs.loss, PREFERENCE: tally_of(outputs.preferences), REWARD: tally_of(outputs.rewards)}
        tallies |= built_in.tallies
        for name in next(iter(outputs.metrics.values()), {}):
            tallies[name] = tally_of({position: values[name] for position, values in outputs.metrics.items()})
        answered = {position: as_asked[position] for position in sorted(outputs.answers)}
        applying = {name: tally for name, tally in tallies.items() if tally[:, 1].any()}
        return cls(rows, answered, outputs, built_in, applying, chosen)

    @property
    def asked(self) -> dict[int, Row]:
        """Return the rows whose answer is scored against a reference, by position."""
        return self.built_in.scored_rows

    @property
    def has_choices(self) -> bool:
        """Return whether the answers were chosen from a closed set."""
        return bool(self.built_in.choices.scores)

    @property
    def detections(self) -> Detections:
        return self.built_in.detections

    @cached_property
    def replies(self) -> dict[int, Reply]:
        """Return the part of each answer that is scored, by position."""
        return {position: reply_of(answer) for position, answer in self.outputs.answers.items()}

    @cached_property
    def totals(self) -> dict[str, float]:
        """Return the value of every score over all rows, by name."""
        return {name: ratio(tally) for name, tally in self.tallies.items()} | self.built_in.totals

    @cached_property
    def leading(self) -> list[str]:
        """Return the names of the scores that suit these rows best, with the most informative one first."""
        names = [self.chosen] if self.chosen and self.chosen in self.totals else []
        if self.outputs.preferences:
            names.append(PREFERENCE)
        if self.outputs.rewards:
            names.append(REWARD)
        if not self.built_in.leading and "loss" in self.tallies:
            names.append("loss")
        return list(dict.fromkeys(names + self.built_in.leading))

    def row_score_name(self, name: str) -> str:
        """Return the name of the score to show for a single row in place of `name`.

        A row has no mAP, but it has a box F1.
        """
        if name in self.built_in.choices.scores:
            return "accuracy"
        return ROW_SCORE if name in self.detections.scores else name

    def row_weights(self, name: str) -> NDArray[np.float64]:
        """Return what each row adds to a score's denominator. It is 0 where the score does not apply."""
        return self.tallies[self.row_score_name(name)][:, 1]

    def resampled(self, groups: Sequence[str]) -> dict[str, NDArray[np.float64]]:
        """Return each score's values in the bootstrap draws. The same groups always give the same draws."""
        columns = np.concatenate(list(self.tallies.values()), axis=1)
        sums, box_scores, choice_scores = [], [], []
        for weights in resampled_weights(groups):
            sums.append(weights @ columns)
            if self.detections.scores:
                box_scores.append(self.detections.weighted(weights))
            if self.built_in.choices.scores:
                choice_scores.append(self.built_in.choices.weighted(weights))
        by_column = np.transpose(sums)
        with np.errstate(invalid="ignore"):  # a draw may have no row to which a score applies
            draws = dict(zip(self.tallies, by_column[::2] / by_column[1::2], strict=True))
        if choice_scores:
            draws |= dict(zip(CHOICE_SCORES, np.transpose(choice_scores), strict=True))
        return draws | (dict(zip(BOX_SCORES, np.transpose(box_scores), strict=True)) if box_scores else {})

    @cached_property
    def by_row(self) -> list[dict[str, float]]:
        """Return the values of the scores that apply to each row, including its loss."""
        found: list[dict[str, float]] = [{} for _ in self.rows]
        for name, tally in self.tallies.items():
            for row_scores, value in zip(found, values_by_row(tally), strict=True):
                if value is not None:
                    row_scores[name] = value
        return found

    @cached_property
    def looping(self) -> set[int]:
        """Return the positions of the answers that repeat themselves, unless a reference of that row does so too."""
        repeating = (position for position, reply in self.replies.items() if loops(reply.shown))
        return {position for position in repeating if not any(map(loops, right_answers(self.answered[position])))}

    @property
    def cut(self) -> int:
        """Return the number of answers that the token limit ended."""
        return sum(map(self.is_cut, self.answered))

    def is_cut(self, position: int) -> bool:
        """Return whether the token limit ended this answer."""
        return not self.outputs.answers[position].finished

    def is_right(self, position: int) -> bool:
        return self.built_in.is_right(position)

    def answer_json(self, position: int, with_confidence: bool) -> dict[str, Any]:
        """Return one answer and its scores, as `evaluation.json` stores them."""
        answer, scores = self.outputs.answers[position], dict(self.by_row[position])
        loss = scores.pop("loss", None)
        found = {
            "answer": self.replies[position].shown,
            "cut": self.is_cut(position),
            "loops": position in self.looping,
        }
        if position in self.detections.found:
            found["boxes"] = [box.to_json() for box in self.detections.found[position]]
        details = {"probabilities": answer.probabilities, "field_confidence": answer.field_confidence}
        found |= {name: value for name, value in details.items() if value is not None}
        return found | {"scores": scores, "loss": loss} | ({"confidence": answer.confidence} if with_confidence else {})


@dataclass(frozen=True)
class Score:
    """Represents one score of two models on the same rows.

    When two runs are compared, `base` is the one to measure against.
    """

    name: str
    base: float
    tuned: float
    difference: float
    interval: Interval | None
    """The 95% confidence interval of the difference."""
    tuned_interval: Interval | None
    groups: int
    """The number of independent groups among the rows with this score. With too few, both intervals are None."""

    @property
    def gain(self) -> float:
        """Return the difference with the sign that makes a better score positive."""
        return -self.difference if self.name in LOWER_IS_BETTER else self.difference

    @property
    def is_ahead(self) -> bool:
        """Return whether `tuned` is the better value, and by more than noise if there is an interval."""
        return self.gain > 0 and self.verdict != "unclear"

    @property
    def verdict(self) -> str:
        """Return one word for the difference, such as "better". It is "unclear" if the interval includes zero."""
        if self.interval is None:
            return NO_INTERVAL
        if self.interval[0] <= 0 <= self.interval[1]:
            return "unclear"
        if not is_built_in(self.name):  # only its author knows which way is better
            return "lower" if self.difference < 0 else "higher"
        return "better" if self.gain > 0 else "worse"

    def cells(self) -> list[str]:
        """Return the texts of this score's table row: its label, both values, the difference and its interval."""
        ends = [formatted_difference(self.name, end) for end in self.interval or []]
        difference = formatted_difference(self.name, self.difference)
        if is_share(self.name):
            difference += " points"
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
        group_count = len({groups[position] for position in np.flatnonzero(tuned.row_weights(name))})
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
    """Tell whether both models have this score on the same rows. Losses must also be over the same tokens."""
    if name not in base.totals or name not in tuned.totals:
        return False
    before, after = base.row_weights(name), tuned.row_weights(name)
    return np.array_equal(before, after) if name == "loss" else np.array_equal(before > 0, after > 0)


def has_changed(models: Sequence[Scored], position: int) -> bool:
    """Tell whether the models' answers to a row differ by more than what exact match ignores."""
    first, *others = (model.replies[position] for model in models)
    return len({model.is_right(position) for model in models}) > 1 or not all(
        same_reply(other, first) for other in others
    )


def seen_in_training(rows: Sequence[Row], seen_locations: Collection[str] | None) -> list[bool] | None:
    """Return for each row whether it is among those that training has seen, or None if that is unknown."""
    return None if seen_locations is None else [row.location in seen_locations for row in rows]


def row_json(row: Row) -> dict[str, Any]:
    """Return a row's question, images and references, as the JSON reports store them."""
    paths = [image.path + (f"#page={image.page}" if image.page else "") for image in row.images]
    asked: dict[str, Any] = {
        "row": row.location,
        "question": row.question,
        "image": next(iter(paths), None),
        "images": paths,
    }
    if row.dataset:
        asked["dataset"] = row.dataset
    boxes = labelled_boxes(row)
    if boxes is not None:
        asked["reference_boxes"] = [box.to_json() for box in boxes]
    return asked | {"reference": next(iter(right_answers(row)), None), "accepted": right_answers(row)}

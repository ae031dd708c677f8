"""A comparison's scores, for the terminal and as JSON."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.subjects import subjects_of
from vlm_finetune.evaluation.comparison import Comparison, Outputs
from vlm_finetune.scores.bootstrap import Interval, intervals
from vlm_finetune.scores.custom import Metric, tally_metric
from vlm_finetune.scores.references import right_answers, scorable
from vlm_finetune.scores.tallies import (
    FIELD,
    Tally,
    formatted,
    formatted_difference,
    is_built_in,
    is_share,
    label,
    leading_scores,
    ratio,
    tally_scores,
)
from vlm_finetune.terminal import console, counted, say, warn

FORMAT_VERSION = 1
SHOWN_CHARACTERS = 120


@dataclass(frozen=True)
class Score:
    name: str
    base: float
    tuned: float
    difference: float
    interval: Interval | None
    """Of the difference."""
    tuned_interval: Interval | None

    @property
    def verdict(self) -> str:
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "unclear"
        if not is_built_in(self.name):  # only its author knows which way is better
            return "lower" if self.difference < 0 else "higher"
        return "better" if (self.difference < 0) == (self.name in LOWER_IS_BETTER) else "worse"

    def cells(self) -> list[str]:
        ends = [formatted_difference(self.name, end) for end in self.interval or []]
        difference = formatted_difference(self.name, self.difference) + " points" * is_share(self.name)
        values = [formatted(self.name, self.base), formatted(self.name, self.tuned)]
        return [label(self.name), *values, difference, " to ".join(ends) or "n/a"]


@dataclass(frozen=True)
class Report:
    comparison: Comparison
    scores: list[Score]
    """Those that suit the answers come first."""
    leading: list[str]
    seen: list[bool] | None
    """For each row, whether training saw its image, or its prompt if it has none. None where that is unknown."""

    @property
    def images(self) -> int:
        return len({image.digest for row in self.comparison.rows for image in row.images})

    @property
    def headline(self) -> str:
        score, rows = self.scores[0], counted(len(self.comparison.rows), "row" if self.warning else "unseen row")
        name, base, tuned, difference, interval = score.cells()
        change = f"{difference}, 95% interval {interval}" if score.interval else difference
        return f"{name} on {rows}: base {base}, tuned {tuned} ({change})"

    @property
    def answers_cut(self) -> dict[str, int]:
        sides = {"base": self.comparison.base, "tuned": self.comparison.tuned}
        return {side: sum(not each.finished for each in outputs.answers.values()) for side, outputs in sides.items()}

    @property
    def cut_note(self) -> str | None:
        cut, comparison = self.answers_cut, self.comparison
        if not any(cut.values()):
            return None
        return (
            f"Answers cut at the token limit, and scored as they stood: base {cut['base']:,} and tuned "
            f"{cut['tuned']:,} of {len(comparison.tuned.answers):,}. For longer ones, raise evaluate's "
            f"--max-new-tokens, now {comparison.max_new_tokens}."
        )

    @property
    def warning(self) -> str | None:
        if self.seen is None:
            return "The run has no record of its training rows, so these rows were not checked against them."
        if not any(self.seen):
            return None
        first = self.comparison.rows[self.seen.index(True)].location
        subject = "an image" if self.images else "a prompt"
        return (
            f"In {sum(self.seen):,} of {counted(len(self.seen), 'row')}, {subject} was in the training data, first at "
            f"{first}. Expect lower scores on new ones."
        )


def build_report(
    comparison: Comparison, trained_on: Collection[str] | None, metrics: Mapping[str, Metric] | None = None
) -> Report:
    rows = comparison.rows
    base, tuned = (_tallies(comparison, outputs, metrics or {}) for outputs in (comparison.base, comparison.tuned))
    references = [right_answers(row)[0] for row in scorable(rows).values()]
    leading = leading_scores(references) if references else ["loss"]
    if "json_fields" in leading:
        leading += [name for name in tuned if name.startswith(FIELD)]
    names = list(dict.fromkeys([*leading, *tuned]))
    # Both models have the same denominators, so the difference is a ratio too, and is resampled in pairs.
    differences = [tuned[name] - base[name] * [1, 0] for name in names]
    found = intervals([*differences, *(tuned[name] for name in names)], [subjects_of(row)[0] for row in rows])
    scores = [
        Score(name, ratio(base[name]), ratio(tuned[name]), ratio(difference), interval, tuned_interval)
        for name, difference, interval, tuned_interval in zip(
            names, differences, found, found[len(names) :], strict=False
        )
    ]
    seen = None if trained_on is None else [any(each in trained_on for each in subjects_of(row)) for row in rows]
    return Report(comparison, scores, leading, seen)


def _tallies(comparison: Comparison, outputs: Outputs, metrics: Mapping[str, Metric]) -> dict[str, Tally]:
    rows = comparison.rows
    asked = scorable(rows)
    tallies = {"loss": outputs.loss} if outputs.loss[:, 1].any() else {}
    answers, references = [outputs.answers[place].text for place in asked], list(map(right_answers, asked.values()))
    own = {name: tally_metric(name, metric, answers, references) for name, metric in metrics.items() if asked}
    for name, tally in (tally_scores(answers, references) | own).items():
        tallies[name] = np.zeros((len(rows), 2))
        tallies[name][list(asked)] = tally
    return tallies


def report_json(report: Report, facts: dict[str, Any]) -> dict[str, Any]:
    comparison = report.comparison
    return {
        "format_version": FORMAT_VERSION,
        **facts,
        "rows": len(comparison.rows),
        "images": report.images,
        "rows_seen_in_training": None if report.seen is None else sum(report.seen),
        "max_new_tokens": comparison.max_new_tokens,
        "answers_cut": report.answers_cut,
        "leading": report.leading,
        "scores": {fields.pop("name"): fields for fields in map(asdict, report.scores)},
        "answers": [
            {
                "row": row.location,
                "question": row.question,
                "reference": row.answer,
                "accepted": right_answers(row),
                "base": base.text,
                "tuned": tuned.text,
                "base_cut": not base.finished,
                "tuned_cut": not tuned.finished,
            }
            for row, base, tuned in comparison.answered()
        ],
    }


def show_answers(comparison: Comparison, count: int) -> None:
    table = Table("Question", "Reference", "Base model", "Tuned model")
    for row, base, tuned in comparison.answered()[:count]:
        table.add_row(*map(_printable, (row.question, " | ".join(right_answers(row)), base.text, tuned.text)))
    if table.row_count:
        console.print(table)


def show_scores(report: Report) -> None:
    numbers = (Column(title, justify="right") for title in ("Base", "Tuned", "Difference", "95% interval"))
    table = Table("Score", *numbers)
    for score in report.scores:
        leads = score.name in report.leading
        cells = map(_printable, score.cells())
        table.add_row(*cells, style="bold" if leads else None, end_section=score.name == report.leading[-1])
    console.print(table)
    say(report.headline, "bold")
    if report.warning:
        warn(report.warning)
    if report.cut_note:  # a base model that runs on is usual
        (warn if report.answers_cut["tuned"] else say)(report.cut_note)


def _printable(text: str) -> Text:
    """Short, and without the control characters that a terminal would obey."""
    shown = "".join(character if character.isprintable() else " " for character in text[:SHOWN_CHARACTERS])
    return Text(shown + "…" * (len(text) > SHOWN_CHARACTERS))

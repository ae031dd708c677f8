"""Builds the report that compares the base model with the tuned model, and its JSON form."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.analysis import Confusion, Kept, conflicts, confusion, kept_by_confidence, suspect_labels
from vlm_finetune.metrics.intervals import MIN_GROUPS
from vlm_finetune.metrics.outputs import (
    PairedOutputs,
    Score,
    Scored,
    by_dataset,
    paired_scores,
    row_json,
    seen_in_training,
)
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.score import UNREADABLE_CALLS
from vlm_finetune.metrics.tallies import label
from vlm_finetune.utils.terminal import counted

FORMAT_VERSION = 1
_MOST_NAMED_SCORES = 5


@dataclass(frozen=True)
class Report:
    """Contains the scores of the base and the tuned model on the same rows, with notes for the user."""

    comparison: PairedOutputs
    base: Scored
    tuned: Scored
    scores: list[Score]
    """The scores of both models. The ones that suit the answers best come first."""
    seen: list[bool] | None
    """Whether each row was in the training data. It is None if that is unknown."""
    with_confidence: bool
    datasets: dict[str, "Report"] = field(default_factory=dict)
    """A report for each dataset alone, if the rows are the validation rows of a mix."""

    @property
    def leading(self) -> list[str]:
        return self.tuned.leading

    @property
    def images(self) -> int:
        """Return the number of distinct images in the rows."""
        return count_images(self.comparison.rows)

    @property
    def is_of_training_rows(self) -> bool:
        """Return whether most of the rows were in the training data."""
        return self.seen is not None and 2 * sum(self.seen) > len(self.seen)

    @cached_property
    def conflicts(self) -> list[list[int]]:
        return conflicts(self.tuned.asked)

    @cached_property
    def confusion(self) -> Confusion | None:
        return confusion(self.tuned)

    @cached_property
    def kept(self) -> list[Kept]:
        """Return the tuned model's accuracy when only its most confident answers are kept."""
        return kept_by_confidence(self.tuned) if self.with_confidence else []

    @property
    def headline(self) -> str:
        """Return one line that gives the leading score of both models."""
        if not self.scores:
            return unscored_headline(self.tuned)
        score, rows = self.scores[0], counted(len(self.comparison.rows), "row" if self.warning else "unseen row")
        name, base, tuned, difference, interval = score.cells()
        change = f"{difference}, 95% interval {interval}" if score.interval else difference
        return f"{name} on {rows}: base {base}, tuned {tuned} ({change})"

    @property
    def cut_note(self) -> str | None:
        """Return a note on how many answers the token limit cut, or None if it cut none."""
        return cut_note({"base": self.base, "tuned": self.tuned}, self.comparison.max_new_tokens)

    @property
    def loop_note(self) -> str | None:
        """Return a note on how many answers repeat themselves, or None if none does."""
        return loop_note({"base": self.base, "tuned": self.tuned})

    @property
    def unreadable_note(self) -> str | None:
        """Return a note on how many answers have tool calls that cannot be parsed, or None if none has."""
        return unreadable_note({"base": self.base, "tuned": self.tuned})

    @property
    def interval_note(self) -> str | None:
        return interval_note(self.scores)

    @property
    def warning(self) -> str | None:
        return overlap_warning(self.comparison.rows, self.seen)


def build_report(
    comparison: PairedOutputs, seen_locations: Collection[str] | None, with_confidence: bool = False
) -> Report:
    """Score both models' outputs, over all rows and for each dataset of a mix.

    `seen_locations` has the locations of the rows that were in the training data, or is None if that is unknown.
    """

    def report_of(paired: PairedOutputs, datasets: dict[str, Report]) -> Report:
        base, tuned = (Scored.of(paired.rows, outputs) for outputs in (paired.base, paired.tuned))
        seen = seen_in_training(paired.rows, seen_locations)
        return Report(paired, base, tuned, paired_scores(base, tuned), seen, with_confidence, datasets)

    datasets = {name: report_of(paired, {}) for name, paired in by_dataset(comparison).items()}
    return report_of(comparison, {name: report for name, report in datasets.items() if report.scores})


def count_images(rows: Sequence[Row]) -> int:
    return len({image.digest for row in rows for image in row.images})


def overlap_warning(rows: Sequence[Row], seen: list[bool] | None) -> str | None:
    """Return a warning if some rows were in the training data or could not be checked, and otherwise None."""
    if seen is None:
        return "The run has no record of its training rows, so these rows were not checked against them."
    if not any(seen):
        return None
    shared = "an image, a near copy, the document or the group" if count_images(rows) else "the prompt or the group"
    return (
        f"In {sum(seen):,} of {counted(len(seen), 'row')}, {shared} was in the training data, first at "
        f"{rows[seen.index(True)].location}. Expect lower scores on new ones."
    )


def cut_note(models: Mapping[str, Scored], limit: int) -> str | None:
    """Return a note on how many answers the token limit cut, or None if it cut none."""
    counts = _counts(models, [model.cut for model in models.values()])
    advice = f"For longer ones, raise --max-new-tokens, now {limit}."
    return counts and f"Answers cut at the token limit, and scored as they stood: {counts}. {advice}"


def loop_note(models: Mapping[str, Scored]) -> str | None:
    """Return a note on how many answers repeat themselves, or None if none does."""
    counts = _counts(models, [len(model.looping) for model in models.values()])
    return counts and f"Answers that loop: {counts}."


def unreadable_note(models: Mapping[str, Scored]) -> str | None:
    """Return a note on how many answers have tool calls that cannot be parsed, or None if none has."""
    counts = _counts(models, [len(model.built_in.unreadable) for model in models.values()])
    return counts and f"Answers that are not scored: {counts}. {UNREADABLE_CALLS}"


def interval_note(scores: Sequence[Score]) -> str | None:
    """Say which scores rest on too few independent groups to have an interval, or return None if none does."""
    lacking = [score for score in scores if score.interval is None]
    if not lacking:
        return None
    names = ", ".join(label(score.name) for score in lacking[:_MOST_NAMED_SCORES])
    if len(lacking) > _MOST_NAMED_SCORES:
        names += f" and {len(lacking) - _MOST_NAMED_SCORES} more"
    group_counts = {score.groups for score in lacking}
    found = f"{'only' if len(group_counts) == 1 else 'at most'} {counted(max(group_counts), 'independent group')}"
    which = "" if len(lacking) == len(scores) else f" for {names}"
    return (
        f"No interval and no verdict{which}: the rows form {found}, "
        f"and {MIN_GROUPS} are needed. Rows with the same images, or with one value in --group-column, are one group."
    )


def unscored_headline(model: Scored) -> str:
    """Return the headline for rows that have no reference to score against."""
    return f"Answers to {counted(len(model.answered), 'row')}, with no score"


def _counts(models: Mapping[str, Scored], counts: list[int]) -> str | None:
    """Return a text such as "base 3 and tuned 1 of 40", or None if all counts are zero."""
    *others, last = (f"{name} {count:,}" for name, count in zip(models, counts, strict=True))
    total = len(next(iter(models.values())).answered)
    return f"{', '.join(others)} and {last} of {total:,}" if any(counts) else None


def report_json(report: Report, facts: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `evaluation.json`. `facts` has its entries about the run and the dataset."""
    comparison, asked, matrix = report.comparison, report.tuned.asked, report.confusion
    return {
        "format_version": FORMAT_VERSION,
        **facts,
        "rows": len(comparison.rows),
        "images": report.images,
        "rows_seen_in_training": None if report.seen is None else sum(report.seen),
        "max_new_tokens": comparison.max_new_tokens,
        "answers_looping": {"base": len(report.base.looping), "tuned": len(report.tuned.looping)},
        "rows_with_unreadable_calls": len(report.tuned.built_in.unreadable),
        **_scores_json(report),
        "datasets": {
            name: {"rows": len(part.comparison.rows)} | _scores_json(part) for name, part in report.datasets.items()
        },
        "confusion": matrix and {"labels": matrix.labels, "counts": matrix.counts},
        "kept_by_confidence": list(map(asdict, report.kept)),
        "conflicting_labels": [
            [
                {"row": asked[position].location, "reference": right_answers(asked[position])[0]}
                for position in positions
            ]
            for positions in report.conflicts
        ],
        "suspect_labels": suspect_labels(report.tuned) if report.is_of_training_rows else [],
        "answers": [_answer_json(report, position) for position in report.tuned.answered],
    }


def _scores_json(report: Report) -> dict[str, Any]:
    return {
        "answers_cut": {"base": report.base.cut, "tuned": report.tuned.cut},
        "leading": report.leading,
        "scores": {fields.pop("name"): fields for fields in map(asdict, report.scores)},
    }


def _answer_json(report: Report, position: int) -> dict[str, Any]:
    """Return one row's entry in `evaluation.json`, with both models' answers and scores."""
    base, tuned = (model.answer_json(position, report.with_confidence) for model in (report.base, report.tuned))
    texts = {"base": base.pop("answer"), "tuned": tuned.pop("answer")}
    marks = {f"tuned_{name}": tuned.pop(name) for name in ("cut", "loops")}
    return (
        row_json(report.tuned.answered[position])
        | texts
        | tuned
        | marks
        | {f"base_{name}": base[name] for name in base}
    )

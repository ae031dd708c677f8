"""Builds the report that compares the base model with the tuned model, and its JSON form."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from vlm_finetune.config.run_flags import MAX_ERROR
from vlm_finetune.data.row import Row
from vlm_finetune.metrics.analysis import Confusion, Kept, conflicts, confusion, kept_by_confidence, suspect_labels
from vlm_finetune.metrics.findings import BASE, Conclusion, conclude
from vlm_finetune.metrics.intervals import MIN_GROUPS
from vlm_finetune.metrics.outputs import (
    CONSTANT,
    CONTROL_TITLES,
    SWAPPED,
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
from vlm_finetune.metrics.tallies import formatted, label
from vlm_finetune.metrics.thresholds import AcceptedField, accepted_fields
from vlm_finetune.metrics.trend import Metrics, falling_loss
from vlm_finetune.utils.terminal import counted

FORMAT_VERSION = 1
NO_BETTER = "no better than a constant"
_MISSING = {CONSTANT: "for a constant answer", SWAPPED: "with swapped images"}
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
    controls: dict[str, Scored]
    against: dict[str, dict[str, Score]]
    """For each control, the tuned model's scores against it, by name. In these, `base` is the control's value."""
    falling_loss: str | None
    """Words that say how the loss was still falling when training stopped, if it was."""
    datasets: dict[str, "Report"] = field(default_factory=dict)
    """A report for each dataset alone, if the rows are the validation rows of a mix."""
    chosen_on: int = 0
    """The number of rows by whose score `tune` chose the run."""
    taken: Collection[str] = ()
    """The run's `steps_taken`, which the conclusion does not advise."""
    max_error: float = MAX_ERROR
    """The share of a JSON field's accepted values that may be wrong."""

    @property
    def has_base(self) -> bool:
        return self.comparison.has_base

    @property
    def models(self) -> dict[str, Scored]:
        """Return the scored answers of each model that is shown, by its name in notes."""
        return {"base": self.base, "tuned": self.tuned} if self.has_base else {"model": self.tuned}

    @cached_property
    def accepted_fields(self) -> list[AcceptedField]:
        """Return how many values of each JSON field can be accepted by their confidence."""
        return accepted_fields(self.tuned, self.max_error) if self.with_confidence else []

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

    @cached_property
    def conclusion(self) -> Conclusion:
        """Return the findings and the closing sentences."""
        if not self.has_base:
            return Conclusion([], "")
        rivals = {BASE: {score.name: score for score in self.scores}} | self.against
        conclusion = conclude(self.tuned, rivals, self.falling_loss, self.taken)
        if self.is_of_training_rows:
            bias = "Training has seen most of these rows"
        elif 2 * self.chosen_on > len(self.comparison.rows):
            bias = "`tune` chose this run by these rows"
        else:
            return conclusion
        return replace(
            conclusion, text=conclusion.text and f"{conclusion.text} {bias}, so judge the model on new ones."
        )

    @property
    def titles(self) -> list[str]:
        """Return the titles of the columns that `cells` fills."""
        if not self.has_base:
            return ["Score", "Value", "95% interval"]
        controls = [CONTROL_TITLES[control] for control in self.against]
        return ["Score", "Base", *controls, "Tuned", "Tuned minus base", "95% interval"]

    def cells(self, score: Score) -> list[str]:
        """Return the texts of a score's table row, with the value of each control after that of the base model."""
        name, base, tuned, difference, interval = score.cells()
        if not self.has_base:
            return [name, tuned, " to ".join(formatted(score.name, end) for end in score.tuned_interval or ()) or "n/a"]
        controls = (scores.get(score.name) for scores in self.against.values())
        values = (formatted(score.name, found.base) if found else "n/a" for found in controls)
        return [name, base, *values, tuned, difference.removesuffix(" points"), interval]

    def verdict(self, score: Score) -> str:
        """Return what a score shows. A gain over the base model is no success if a constant answer does as well."""
        if not self.has_base:
            return ""
        constant = self.against.get(CONSTANT, {}).get(score.name)
        return NO_BETTER if score.verdict == "better" and constant and not constant.is_ahead else score.verdict

    @property
    def headline(self) -> str:
        """Return one line with the leading score, and its difference from the base model or from a better constant."""
        if not self.scores:
            return unscored_headline(self.tuned)
        score, rows = self.scores[0], counted(len(self.comparison.rows), "row" if self.warning else "unseen row")
        name, base, tuned, difference, interval = score.cells()
        if not self.has_base:
            return f"{name} on {counted(len(self.comparison.rows), 'row')}: {tuned}"
        values = f"base {base}"
        if constant := self.against.get(CONSTANT, {}).get(score.name):
            values += f", constant {formatted(score.name, constant.base)}"
            rival, against = ("constant", constant) if constant.gain <= score.gain else ("base", score)
            *_, difference, interval = against.cells()
            difference += f" against the {rival}"
        change = f"{difference}, 95% interval {interval}" if score.interval else difference
        return f"{name} on {rows}: {values}, tuned {tuned} ({change})"

    @property
    def control_notes(self) -> list[str]:
        """Return a sentence for each missing control, which says why."""
        missing = self.comparison.missing_controls
        return [f"There is no score {_MISSING[control]}. {reason}" for control, reason in missing.items()]

    @property
    def cut_note(self) -> str | None:
        """Return a note on how many answers the token limit cut, or None if it cut none."""
        return cut_note(self.models, self.comparison.max_new_tokens)

    @property
    def loop_note(self) -> str | None:
        """Return a note on how many answers repeat themselves, or None if none does."""
        return loop_note(self.models)

    @property
    def unreadable_note(self) -> str | None:
        """Return a note on how many answers have tool calls that cannot be parsed, or None if none has."""
        return unreadable_note(self.models)

    @property
    def interval_note(self) -> str | None:
        return interval_note(self.scores)

    @property
    def warning(self) -> str | None:
        return overlap_warning(self.comparison.rows, self.seen, self.chosen_on) if self.has_base else None


def build_report(
    comparison: PairedOutputs,
    seen_locations: Collection[str] | None,
    with_confidence: bool = False,
    metrics: Metrics = (),
    chosen_on: int = 0,
    taken: Collection[str] = (),
    max_error: float = MAX_ERROR,
) -> Report:
    """Score both models' outputs, over all rows and for each dataset of a mix.

    Args:
        comparison: The outputs of both models and of the controls.
        seen_locations: The locations of the rows that were in the training data, or None if that is unknown.
        with_confidence: Whether the report has the answers' confidence.
        metrics: The lines of `metrics.jsonl`, if the tuned model has the last weights of a supervised run.
        chosen_on: The number of rows by whose score `tune` chose the run.
        taken: The run's `steps_taken`, which the conclusion does not advise.
        max_error: The share of a JSON field's accepted values that may be wrong.
    """

    def report_of(paired: PairedOutputs, datasets: dict[str, Report], history: Metrics) -> Report:
        base, tuned = (Scored.of(paired.rows, outputs, paired.chosen) for outputs in (paired.base, paired.tuned))
        controls = {
            name: Scored.of(paired.rows, paired.controls[name]) for name in CONTROL_TITLES if name in paired.controls
        }
        against = {
            name: {score.name: score for score in paired_scores(control, tuned)} for name, control in controls.items()
        }
        against.get(CONSTANT, {}).pop("calibration_error", None)  # a constant has no probabilities of its own
        return Report(
            paired,
            base,
            tuned,
            scores=paired_scores(base, tuned),
            seen=seen_in_training(paired.rows, seen_locations),
            with_confidence=with_confidence,
            controls=controls,
            against=against,
            falling_loss=falling_loss(history, tuned.totals.get("loss")),
            datasets=datasets,
            chosen_on=chosen_on,
            taken=taken,
            max_error=max_error,
        )

    datasets = {name: report_of(paired, {}, ()) for name, paired in by_dataset(comparison).items()}
    scored = {name: report for name, report in datasets.items() if report.scores}
    return report_of(comparison, scored, metrics)


def count_images(rows: Sequence[Row]) -> int:
    return len({image.digest for row in rows for image in row.images})


def overlap_warning(rows: Sequence[Row], seen: list[bool] | None, chosen_on: int) -> str | None:
    """Return a warning if the scores may be too good, because training or `tune` has seen some rows, or else None."""
    warnings = [_trained_rows_warning(rows, seen)]
    if chosen_on:
        warnings.append(
            f"`tune` chose this run by its score on {chosen_on:,} of these rows, so its scores here are too good. "
            "Pass --dataset with other rows."
        )
    return " ".join(filter(None, warnings)) or None


def _trained_rows_warning(rows: Sequence[Row], seen: list[bool] | None) -> str | None:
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
    listed = f"{', '.join(others)} and {last}" if others else f"{counts[0]:,}"
    return f"{listed} of {total:,}" if any(counts) else None


def report_json(report: Report, facts: dict[str, Any]) -> dict[str, Any]:
    """Return the content of `evaluation.json`. `facts` has its entries about the run and the dataset."""
    comparison, asked, matrix = report.comparison, report.tuned.asked, report.confusion
    return {
        "format_version": FORMAT_VERSION,
        **facts,
        "rows": len(comparison.rows),
        "images": report.images,
        "rows_seen_in_training": None if report.seen is None else sum(report.seen),
        "rows_chosen_on": report.chosen_on,
        "max_new_tokens": comparison.max_new_tokens,
        "answers_looping": {"base": len(report.base.looping), "tuned": len(report.tuned.looping)},
        "rows_with_unreadable_calls": len(report.tuned.built_in.unreadable),
        **_scores_json(report),
        "missing_controls": comparison.missing_controls,
        "datasets": {
            name: {"rows": len(part.comparison.rows)} | _scores_json(part) for name, part in report.datasets.items()
        },
        "confusion": matrix and {"labels": matrix.labels, "counts": matrix.counts},
        "kept_by_confidence": list(map(asdict, report.kept)),
        "max_error": report.max_error,
        "accepted_fields": list(map(asdict, report.accepted_fields)),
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
        "scores": {score.name: _score_json(report, score) for score in report.scores},
        "findings": list(map(asdict, report.conclusion.findings)),
        "conclusion": report.conclusion.text,
    }


def _score_json(report: Report, score: Score) -> dict[str, Any]:
    """Return one score's entry: both models' values, and for each control its value and the paired interval."""
    entry = {key: value for key, value in asdict(score).items() if key != "name"}
    if not report.has_base:
        entry |= dict.fromkeys(("base", "difference", "interval"))
    for control in CONTROL_TITLES:
        found = report.against.get(control, {}).get(score.name)
        entry |= {control: found and found.base, f"{control}_interval": found and found.interval}
    return entry


def _answer_json(report: Report, position: int) -> dict[str, Any]:
    """Return one row's entry in `evaluation.json`, with both models' answers and scores."""
    base, tuned = (model.answer_json(position, report.with_confidence) for model in (report.base, report.tuned))
    base = base if report.has_base else dict.fromkeys(base)
    texts = {"base": base.pop("answer"), "tuned": tuned.pop("answer"), **dict.fromkeys(CONTROL_TITLES)}
    texts |= {name: control.replies[position].shown for name, control in report.controls.items()}
    marks = {f"tuned_{name}": tuned.pop(name) for name in ("cut", "loops")}
    return (
        row_json(report.tuned.answered[position])
        | texts
        | tuned
        | marks
        | {f"base_{name}": base[name] for name in base}
    )

"""Ranks runs that were scored on the same rows, and describes the result in sentences and as JSON."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.metrics.intervals import MIN_GROUPS
from vlm_finetune.metrics.outputs import Score, Scored, has_changed, paired_scores, row_json
from vlm_finetune.metrics.report import (
    count_images,
    cut_note,
    interval_note,
    loop_note,
    overlap_warning,
    unreadable_note,
    unscored_headline,
)
from vlm_finetune.metrics.tallies import formatted, label
from vlm_finetune.utils.terminal import counted

FORMAT_VERSION = 1
WITHIN_NOISE = "within noise"


@dataclass(frozen=True)
class ComparedRun:
    """Represents one run in a comparison, with its scored answers."""

    name: str
    """A short name that no other run in the comparison has."""
    facts: dict[str, Any]
    """The run's folder, checkpoint, model, precision and schema, as the JSON file has them."""
    scored: Scored
    seen: list[bool] | None
    """For each row, whether the run has seen it in training. None if the run has no record of that."""
    metrics: list[dict[str, Any]]
    """The lines of the run's `metrics.jsonl`."""
    chosen_on: int = 0
    """The number of rows by whose score `tune` chose the run."""
    is_ours: bool = True
    """False for a model from the Hub or on a server, of which no record of training is expected."""

    @cached_property
    def scores(self) -> dict[str, Score]:
        """Return the run's scores by name, each with its value and its own interval.

        They come from pairing it with itself.
        """
        return {score.name: score for score in paired_scores(self.scored, self.scored)}


@dataclass(frozen=True)
class RunComparison:
    """Contains several runs that were scored on the same rows. A run's number is its position in `runs`."""

    runs: list[ComparedRun]
    settings: dict[str, list[Any]]
    """The settings in which the runs differ, each with the value of every run."""
    dataset: str
    max_new_tokens: int
    with_confidence: bool
    datasets: dict[str, "RunComparison"] = field(default_factory=dict)
    """If the rows come from several datasets: the comparison on each dataset alone."""

    @property
    def models(self) -> dict[str, Scored]:
        """Return the scored answers of each run, by the run's name."""
        return {run.name: run.scored for run in self.runs}

    @property
    def first(self) -> Scored:
        """Return the scored answers of the first run, with which the other runs are compared."""
        return self.runs[0].scored

    @cached_property
    def score_names(self) -> list[str]:
        """Return the names of the scores that every run has. The first is the leading score, which ranks the runs."""
        return [name for name in self.runs[0].scores if all(name in run.scores for run in self.runs)]

    @cached_property
    def pairs(self) -> dict[tuple[int, int], dict[str, Score]]:
        """Return the paired scores of each run against each earlier run, by the two runs' numbers, earlier first."""
        return {
            (one, other): {score.name: score for score in paired_scores(earlier.scored, later.scored)}
            for (one, earlier), (other, later) in combinations(enumerate(self.runs), 2)
        }

    @cached_property
    def best(self) -> int:
        """Return the number of the run with the best leading score."""
        if not self.score_names:
            return 0
        sign = -1 if self.score_names[0] in LOWER_IS_BETTER else 1
        values = [sign * run.scores[self.score_names[0]].tuned for run in self.runs]
        return max(range(len(values)), key=values.__getitem__)

    @cached_property
    def changed(self) -> list[int]:
        """Return the positions of the rows on which the runs' answers differ."""
        return [position for position in self.first.answered if has_changed(list(self.models.values()), position)]

    def became_right_and_wrong(self, one: int, other: int) -> tuple[int, int]:
        """Count the rows that are wrong in run `one` and right in run `other`, and the rows where it is the reverse."""
        models = self.runs[one].scored, self.runs[other].scored
        rights = [set(filter(model.is_right, models[0].asked.keys() & models[1].asked.keys())) for model in models]
        return len(rights[1] - rights[0]), len(rights[0] - rights[1])

    def got_better_and_worse(self, one: int, other: int) -> tuple[int, int]:
        """Count the rows whose leading score is better in run `other` than in run `one`, and those that are worse."""
        if not self.score_names:
            return 0, 0
        name = self.first.row_score_name(self.score_names[0])
        sign = -1 if name in LOWER_IS_BETTER else 1
        rows = zip(self.runs[one].scored.by_row, self.runs[other].scored.by_row, strict=True)
        changes = [sign * (after[name] - before[name]) for before, after in rows if name in before and name in after]
        return sum(change > 0 for change in changes), sum(change < 0 for change in changes)

    @property
    def headline(self) -> str:
        """Return one line with the leading score of every run."""
        if not self.score_names:
            return unscored_headline(self.first)
        name = self.score_names[0]
        values = ", ".join(f"{run.name} {formatted(name, run.scores[name].tuned)}" for run in self.runs)
        rows = counted(len(self.first.rows), "row" if self.warnings else "unseen row")
        return f"{label(name)} on {rows}: {values}"

    @property
    def conclusions(self) -> list[str]:
        """Return one sentence for each other run, which says how it compares with the best run by the leading score."""
        if not self.score_names:
            return []
        name = self.score_names[0]
        found = []
        for (one, other), scores in self.pairs.items():
            names = f"{self.runs[other].name} against {self.runs[one].name}"
            if self.best not in (one, other):
                continue
            score = scores.get(name)
            if not score:
                reason = "count different tokens" if name == "loss" else "are scored on different rows"
                found.append(f"{names}: they {reason}, so they cannot be compared by {label(name)}.")
                continue
            *_, difference, interval = score.cells()
            if score.interval:
                outcome = f"{difference} (95% interval {interval}), which is {conclusion_of(score)}"
            else:
                groups = counted(score.groups, "independent group")
                outcome = f"{difference}, with no interval and no verdict: {groups}, where {MIN_GROUPS} are needed"
            found.append(f"{names}: {outcome}. {self._describe_changed_rows(one, other)}")
        return found

    def _describe_changed_rows(self, one: int, other: int) -> str:
        better, worse = self.got_better_and_worse(one, other)
        if self.score_names[0] in ("exact_match", "accuracy"):
            return f"{counted(better, 'row')} became right, and {worse:,} wrong."
        by = label(self.first.row_score_name(self.score_names[0]))
        return f"By {by}, {counted(better, 'row')} got better, and {worse:,} worse."

    def cells(self, name: str) -> list[tuple[str, str, str]]:
        """Return a table cell for each run: its value of this score, its difference from run 0, and the conclusion."""
        found = [(formatted(name, self.runs[0].scores[name].tuned), "", "")]
        for number, run in enumerate(self.runs[1:], 1):
            value = formatted(name, run.scores[name].tuned)
            score = self.pairs[0, number].get(name)
            if score:
                *_, difference, interval = score.cells()
                change = difference.removesuffix(" points") + (f" ({interval})" if score.interval else "")
                found.append((value, change, conclusion_of(score)))
            else:
                found.append((value, "", "not comparable"))
        return found

    @property
    def warnings(self) -> list[str]:
        """Return a warning for each run that has seen some of the rows in training, or was chosen by them."""
        ours = [run for run in self.runs if run.is_ours]
        found = {run.name: overlap_warning(run.scored.rows, run.seen, run.chosen_on) for run in ours}
        return [f"{name}: {warning}" for name, warning in found.items() if warning]

    @property
    def notes(self) -> list[str]:
        """Return notes on answers that were cut, that repeat themselves, or whose tool calls could not be read."""
        models = self.models
        return list(filter(None, [unreadable_note(models), cut_note(models, self.max_new_tokens), loop_note(models)]))

    @property
    def interval_note(self) -> str | None:
        """Return a note that says why some scores have no confidence interval, or None if all have one."""
        return interval_note([self.runs[0].scores[name] for name in self.score_names])


def conclusion_of(score: Score) -> str:
    """Return what a difference shows: "better", "worse", "within noise" or "no interval"."""
    return WITHIN_NOISE if score.verdict == "unclear" else score.verdict


def comparison_json(comparison: RunComparison) -> dict[str, Any]:
    """Return the contents of the comparison's JSON file."""

    def row_with_answers(position: int) -> dict[str, Any]:
        answers = [run.scored.answer_json(position, comparison.with_confidence) for run in comparison.runs]
        return row_json(comparison.first.answered[position]) | {"answers": answers}

    return {
        "format_version": FORMAT_VERSION,
        "dataset": comparison.dataset,
        "max_new_tokens": comparison.max_new_tokens,
        **_scores_json(comparison),
        "rows_chosen_on": [run.chosen_on for run in comparison.runs],
        "datasets": {name: _scores_json(part) for name, part in comparison.datasets.items()},
        "settings": comparison.settings,
        "changed": list(map(row_with_answers, comparison.changed)),
        "answers": list(map(row_with_answers, comparison.first.answered)),
    }


def _scores_json(comparison: RunComparison) -> dict[str, Any]:
    """Return the part of the JSON file that is repeated for each dataset: the scores of the runs and of the pairs."""
    first, runs = comparison.first, comparison.runs

    def difference(score: Score) -> dict[str, Any]:
        return {"difference": score.difference, "interval": score.interval, "verdict": conclusion_of(score)}

    return {
        "rows": len(first.rows),
        "images": count_images(first.rows),
        "leading": first.leading,
        "runs": [
            {
                **run.facts,
                "rows_seen_in_training": None if run.seen is None else sum(run.seen),
                "answers_cut": run.scored.cut,
                "rows_with_unreadable_calls": len(run.scored.built_in.unreadable),
                "scores": {
                    name: {"value": score.tuned, "interval": score.tuned_interval, "groups": score.groups}
                    for name, score in run.scores.items()
                },
            }
            for run in runs
        ],
        "pairs": [
            {
                "runs": pair,
                **dict(zip(("became_right", "became_wrong"), comparison.became_right_and_wrong(*pair), strict=True)),
                **dict(zip(("got_better", "got_worse"), comparison.got_better_and_worse(*pair), strict=True)),
                "scores": {name: difference(score) for name, score in scores.items()},
            }
            for pair, scores in comparison.pairs.items()
        ],
    }

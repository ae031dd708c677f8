"""How runs stand against each other on the same rows, in words and as JSON."""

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
    name: str
    """Short, and no other's."""
    facts: dict[str, Any]
    scored: Scored
    seen: list[bool] | None
    metrics: list[dict[str, Any]]
    """The lines of its `metrics.jsonl`."""

    @cached_property
    def scores(self) -> dict[str, Score]:
        """Against itself, which leaves its value and its own interval."""
        return {score.name: score for score in paired_scores(self.scored, self.scored)}


@dataclass(frozen=True)
class RunComparison:
    entrants: list[ComparedRun]
    settings: dict[str, list[Any]]
    """Those that differ."""
    dataset: str
    max_new_tokens: int
    with_confidence: bool
    datasets: dict[str, "RunComparison"] = field(default_factory=dict)
    """Of a mixed run's validation rows: the same for each dataset alone."""

    @property
    def models(self) -> dict[str, Scored]:
        return {each.name: each.scored for each in self.entrants}

    @property
    def first(self) -> Scored:
        return self.entrants[0].scored

    @cached_property
    def names(self) -> list[str]:
        """Of the scores that every run has, the most telling first."""
        return [name for name in self.entrants[0].scores if all(name in each.scores for each in self.entrants)]

    @cached_property
    def pairs(self) -> dict[tuple[int, int], dict[str, Score]]:
        """Each run against each earlier one."""
        return {
            (one, other): {score.name: score for score in paired_scores(earlier.scored, later.scored)}
            for (one, earlier), (other, later) in combinations(enumerate(self.entrants), 2)
        }

    @cached_property
    def best(self) -> int:
        if not self.names:
            return 0
        sign = -1 if self.names[0] in LOWER_IS_BETTER else 1
        return max(range(len(self.entrants)), key=lambda run: sign * self.entrants[run].scores[self.names[0]].tuned)

    @cached_property
    def changed(self) -> list[int]:
        return [place for place in self.first.answered if has_changed(list(self.models.values()), place)]

    def turned(self, one: int, other: int) -> tuple[int, int]:
        """How many rows the other run has right and the one wrong, and the reverse."""
        models = self.entrants[one].scored, self.entrants[other].scored
        rights = [set(filter(model.is_right, models[0].asked.keys() & models[1].asked.keys())) for model in models]
        return len(rights[1] - rights[0]), len(rights[0] - rights[1])

    def moved(self, one: int, other: int) -> tuple[int, int]:
        """Count the rows whose leading score is better in run `other` than in run `one`, and those that are worse."""
        if not self.names:
            return 0, 0
        name = self.first.row_score_name(self.names[0])
        sign = -1 if name in LOWER_IS_BETTER else 1
        rows = zip(self.entrants[one].scored.by_row, self.entrants[other].scored.by_row, strict=True)
        gains = [sign * (after[name] - before[name]) for before, after in rows if name in before and name in after]
        return sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)

    @property
    def headline(self) -> str:
        if not self.names:
            return unscored_headline(self.first)
        name = self.names[0]
        values = ", ".join(f"{each.name} {formatted(name, each.scores[name].tuned)}" for each in self.entrants)
        return f"{label(name)} on {counted(len(self.first.rows), 'row' if self.warnings else 'unseen row')}: {values}"

    @property
    def verdicts(self) -> list[str]:
        """By the leading score, of the best run and each other."""
        found = []
        for (one, other), scores in self.pairs.items():
            names = f"{self.entrants[other].name} against {self.entrants[one].name}"
            if not self.names or self.best not in (one, other):
                continue
            if not (score := scores.get(self.names[0])):
                reason = "count different tokens" if self.names[0] == "loss" else "are scored on different rows"
                found.append(f"{names}: they {reason}, so they cannot be compared by {label(self.names[0])}.")
                continue
            *_, difference, interval = score.cells()
            if score.interval:
                outcome = f"{difference} (95% interval {interval}), which is {verdict(score)}"
            else:
                groups = counted(score.groups, "independent group")
                outcome = f"{difference}, with no interval and no verdict: {groups}, where {MIN_GROUPS} are needed"
            found.append(f"{names}: {outcome}. {self._rows_moved(one, other)}")
        return found

    def _rows_moved(self, one: int, other: int) -> str:
        better, worse = self.moved(one, other)
        if self.names[0] == "exact_match":
            return f"{counted(better, 'row')} became right, and {worse:,} wrong."
        by = label(self.first.row_score_name(self.names[0]))
        return f"By {by}, {counted(better, 'row')} got better, and {worse:,} worse."

    def cells(self, name: str) -> list[tuple[str, str, str]]:
        """For each run: its value, its difference from the first run, and the verdict on that."""
        found = [(formatted(name, self.entrants[0].scores[name].tuned), "", "")]
        for run, each in enumerate(self.entrants[1:], 1):
            value = formatted(name, each.scores[name].tuned)
            if score := self.pairs[0, run].get(name):
                *_, difference, interval = score.cells()
                change = difference.removesuffix(" points") + (f" ({interval})" if score.interval else "")
                found.append((value, change, verdict(score)))
            else:
                found.append((value, "", "not comparable"))
        return found

    @property
    def warnings(self) -> list[str]:
        found = {each.name: overlap_warning(each.scored.rows, each.seen) for each in self.entrants}
        return [f"{name}: {warning}" for name, warning in found.items() if warning]

    @property
    def notes(self) -> list[str]:
        models = self.models
        return list(filter(None, [unreadable_note(models), cut_note(models, self.max_new_tokens), loop_note(models)]))

    @property
    def interval_note(self) -> str | None:
        return interval_note([self.entrants[0].scores[name] for name in self.names])


def verdict(score: Score) -> str:
    return WITHIN_NOISE if score.verdict == "unclear" else score.verdict


def standings_json(standings: RunComparison) -> dict[str, Any]:
    def row_with_answers(place: int) -> dict[str, Any]:
        answers = [each.scored.answer_json(place, standings.with_confidence) for each in standings.entrants]
        return row_json(standings.first.answered[place]) | {"answers": answers}

    return {
        "format_version": FORMAT_VERSION,
        "dataset": standings.dataset,
        "max_new_tokens": standings.max_new_tokens,
        **_scores_json(standings),
        "datasets": {name: _scores_json(own) for name, own in standings.datasets.items()},
        "settings": standings.settings,
        "changed": list(map(row_with_answers, standings.changed)),
        "answers": list(map(row_with_answers, standings.first.answered)),
    }


def _scores_json(standings: RunComparison) -> dict[str, Any]:
    first, entrants = standings.first, standings.entrants

    def difference(score: Score) -> dict[str, Any]:
        return {"difference": score.difference, "interval": score.interval, "verdict": verdict(score)}

    return {
        "rows": len(first.rows),
        "images": count_images(first.rows),
        "leading": first.leading,
        "runs": [
            {
                **each.facts,
                "rows_seen_in_training": None if each.seen is None else sum(each.seen),
                "answers_cut": each.scored.cut,
                "rows_with_unreadable_calls": len(each.scored.built_in.unreadable),
                "scores": {
                    name: {"value": own.tuned, "interval": own.tuned_interval, "groups": own.groups}
                    for name, own in each.scores.items()
                },
            }
            for each in entrants
        ],
        "pairs": [
            {
                "runs": pair,
                **dict(zip(("became_right", "became_wrong"), standings.turned(*pair), strict=True)),
                **dict(zip(("got_better", "got_worse"), standings.moved(*pair), strict=True)),
                "scores": {name: difference(score) for name, score in scores.items()},
            }
            for pair, scores in standings.pairs.items()
        ],
    }

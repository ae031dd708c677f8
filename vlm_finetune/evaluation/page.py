"""A report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlm_finetune.data.media.thumbnails import thumbnail_address
from vlm_finetune.data.row import Row
from vlm_finetune.evaluation.report import Report
from vlm_finetune.generation.generator import Generation
from vlm_finetune.scores.references import right_answers
from vlm_finetune.scores.tallies import exact_match, similarity, tally_scores

EXAMPLES = 8
CURVE_POINTS = 400
CURVE_WIDTH, CURVE_HEIGHT = 800, 220


@dataclass(frozen=True)
class Example:
    row: Row
    base: Generation
    tuned: Generation
    base_quality: float
    tuned_quality: float


def render_page(report: Report, facts: dict[str, Any], metrics: Sequence[dict[str, Any]]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    examples = _examples(report)
    worst = sorted((each for each in examples if each.tuned_quality < 1), key=lambda each: each.tuned_quality)
    improved = sorted(
        (each for each in examples if each.tuned_quality > each.base_quality),
        key=lambda each: each.base_quality - each.tuned_quality,
    )
    return environment.get_template("page.html.jinja").render(
        report=report,
        facts=facts,
        curve=_curve(metrics),
        galleries={"Worst answers": _varied(worst), "Most improved": _varied(improved)} if examples else {},
        right_answers=right_answers,
        thumbnail=cache(thumbnail_address),
    )


def _examples(report: Report) -> list[Example]:
    def quality(answer: str, reference: str) -> float:
        """The leading score for this one row. Likeness of the text breaks ties, of which there are many."""
        if exact_match(answer, reference):
            return 1.0
        tally = tally_scores([answer], [reference]).get(report.leading[0])
        return 0.98 * (0.0 if tally is None else tally[0, 0] / tally[0, 1]) + 0.01 * similarity(answer, reference)

    def best(answer: Generation, row: Row) -> float:
        return max(quality(answer.text, reference) for reference in right_answers(row))

    answered = report.comparison.answered()
    return [Example(row, base, tuned, best(base, row), best(tuned, row)) for row, base, tuned in answered]


def _varied(examples: list[Example]) -> list[Example]:
    """The first few, with no image twice."""
    chosen: dict[object, Example] = {}
    for example in examples:
        chosen.setdefault(example.row.images or example.row.location, example)
    return list(chosen.values())[:EXAMPLES]


def _curve(metrics: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The points of an SVG chart. Each training point of a long run is the mean of several steps."""
    training, validation = (
        np.array([(line["step"], line[name]) for line in metrics if line.get(name) is not None], float).reshape(-1, 2)
        for name in ("loss", "val_loss")
    )
    if not len(training):
        return None
    last_step = training[-1, 0]
    training = np.stack([part.mean(axis=0) for part in np.array_split(training, min(CURVE_POINTS, len(training)))])
    top = max(training[:, 1].max(), validation[:, 1].max(initial=0)) or 1.0

    def placed(points: Any) -> list[list[float]]:
        return list((points / [last_step, -top] * [CURVE_WIDTH, CURVE_HEIGHT] + [0, CURVE_HEIGHT]).round(1).tolist())

    strides = (first * 10**power for power in count() for first in (1, 2, 5))
    steps = range(0, int(last_step) + 1, next(stride for stride in strides if last_step <= 8 * stride))
    return {
        "width": CURVE_WIDTH,
        "height": CURVE_HEIGHT,
        "training": placed(training),
        "validation": placed(validation),
        "losses": [(CURVE_HEIGHT * (1 - share), f"{top * share:.2f}") for share in (0, 0.25, 0.5, 0.75, 1)],
        "steps": [(round(CURVE_WIDTH * step / last_step, 1), f"{step:,.0f}") for step in steps],
    }

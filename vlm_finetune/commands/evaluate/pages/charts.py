"""Computes the lines and the axis ticks of the SVG charts, which `chart.html.jinja` draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import ceil
from typing import Any

import numpy as np

from vlm_finetune.metrics.analysis import Kept
from vlm_finetune.metrics.tallies import is_share, label

MOST_POINTS = 400
WIDTH, HEIGHT = 800, 220
_QUARTERS = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class Line:
    """Represents one line of a chart.

    `points` has shape [points, 2], and `colour` numbers a colour of the page's style.
    """

    name: str
    points: Any
    colour: int
    is_dashed: bool = False


def loss_chart(runs: Mapping[str, Sequence[dict[str, Any]]]) -> dict[str, Any] | None:
    """Return the chart of the training and validation losses, or None if no run has logged a loss.

    `runs` maps level run's name to the lines of its `metrics.jsonl`. In a long run, a point is the mean of some steps.
    """
    lines = []
    for number, (run, metrics) in enumerate(runs.items()):
        for key, kind in (("loss", "training"), ("val_loss", "validation")):
            points = [(line["step"], line[key]) for line in metrics if line.get(key) is not None]
            if not points:
                continue
            means = [part.mean(axis=0) for part in np.array_split(np.array(points), min(MOST_POINTS, len(points)))]
            is_validation = kind == "validation"
            colour = number if len(runs) > 1 else int(is_validation)
            lines.append(Line(f"{run} {kind}".strip(), np.stack(means), colour, is_validation))
    if not lines:
        return None

    steps, losses = np.concatenate([line.points for line in lines]).T
    last_step = ceil(steps.max())
    low, high = min(losses.min(), 0), max(losses.max(), 0)  # GRPO's loss can go below zero
    span = high - low or 1.0
    round_strides = (first * 10**power for power in count() for first in (1, 2, 5))
    stride = next(stride for stride in round_strides if last_step <= 8 * stride)
    x_ticks = {step / last_step: f"{step:,}" for step in range(0, last_step + 1, stride)}
    y_ticks = {share: f"{low + span * share:.2f}" for share in _QUARTERS}
    scaled = [replace(line, points=(line.points - [0, low]) / [last_step, span]) for line in lines]
    return _chart(scaled, "optimizer step", x_ticks, y_ticks)


def kept_chart(kept: Sequence[Kept]) -> dict[str, Any] | None:
    """Return the chart of the scores when only the most confident answers are kept, or None without confidences."""
    if not kept:
        return None
    values = [
        {"Accuracy": level.accuracy} | {name: value for name, value in level.scores.items() if is_share(name)}
        for level in kept
    ]
    lines = []
    for colour, name in enumerate(values[0]):
        points = [
            (level.share, scores[name]) for level, scores in zip(kept, values, strict=True) if scores[name] is not None
        ]
        lines.append(Line(label(name), np.array(points), colour))
    shares = {share: f"{share:.0%}" for share in _QUARTERS}
    return _chart(lines, "share of answers kept, the most confident first", shares, shares)


def _chart(lines: list[Line], title: str, x_ticks: dict[float, str], y_ticks: dict[float, str]) -> dict[str, Any]:
    """Return a chart in SVG coordinates. The points and ticks are given as fractions of each axis, from 0 to 1."""
    scale, origin = [WIDTH, -HEIGHT], [0, HEIGHT]
    return {
        "width": WIDTH,
        "height": HEIGHT,
        "title": title,
        "lines": [replace(line, points=(line.points * scale + origin).round(1).tolist()) for line in lines],
        "x_ticks": [(round(WIDTH * share, 1), text) for share, text in x_ticks.items()],
        "y_ticks": [(HEIGHT * (1 - share), text) for share, text in y_ticks.items()],
    }

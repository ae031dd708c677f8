"""Computes the lines and the axis ticks of the SVG charts, which `chart.html.jinja` draws."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import ceil
from typing import Any

import numpy as np

from vlm_finetune.metrics.analysis import Kept
from vlm_finetune.metrics.tallies import is_share, label

MOST_POINTS = 400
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
    labels: Sequence[str] = ()
    """A text for each point. Points with labels stand alone, and are not joined."""


def loss_chart(runs: Mapping[str, Sequence[dict[str, Any]]]) -> dict[str, Any] | None:
    """Return the chart of the training and validation losses, or None if no run has logged a loss.

    `runs` maps each run's name to the lines of its `metrics.jsonl`. In a long run, a point is the mean of some steps.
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
    y_ticks = {share: f"{low + span * share:.2f}" for share in _QUARTERS}
    scaled = [replace(line, points=(line.points - [0, low]) / [last_step, span]) for line in lines]
    return _chart(scaled, "optimizer step", _round_ticks(last_step), y_ticks)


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
            (level.share, min(value, 1))
            for level, scores in zip(kept, values, strict=True)
            if (value := scores[name]) is not None
        ]
        lines.append(Line(label(name), np.array(points), colour))
    shares = {share: f"{share:.0%}" for share in _QUARTERS}
    return _chart(lines, "share of answers kept, the most confident first", shares, shares)


def scatter_chart(
    groups: Mapping[str, Mapping[str, tuple[float, float]]], title: str, y_text: Callable[[float], str]
) -> dict[str, Any] | None:
    """Return a chart of single points, or None if there are none. The x axis starts at zero.

    `groups` maps the name of each colour in the legend to its points, by their labels.
    """
    lines = [
        Line(name, np.array(list(points.values())), colour, labels=list(points))
        for colour, (name, points) in enumerate(groups.items())
        if points
    ]
    if not lines:
        return None
    xs, ys = np.concatenate([line.points for line in lines]).T
    end, margin = max(ceil(xs.max()), 1), (ys.max() - ys.min()) / 10 or 0.01
    low = max(ys.min() - margin, min(ys.min(), 0))  # the margin adds no negative scores
    span = ys.max() + margin - low
    scaled = [replace(line, points=(line.points - [0, low]) / [end, span]) for line in lines]
    return _chart(scaled, title, _round_ticks(end), {share: y_text(low + span * share) for share in _QUARTERS})


def _round_ticks(end: int) -> dict[float, str]:
    """Return ticks at round numbers, for an axis from 0 to `end`."""
    round_strides = (first * 10**power for power in count() for first in (1, 2, 5))
    stride = next(stride for stride in round_strides if end <= 6 * stride)
    return {value / end: f"{value:,}" for value in range(0, end + 1, stride)}


def _chart(lines: list[Line], title: str, x_ticks: dict[float, str], y_ticks: dict[float, str]) -> dict[str, Any]:
    """Return a chart in percentages from its top left corner. Points and ticks are given as shares of each axis."""
    scale, origin = [100, -100], [0, 100]
    return {
        "title": title,
        "lines": [replace(line, points=(line.points * scale + origin).round(2).tolist()) for line in lines],
        "x_ticks": [(round(100 * share, 2), text) for share, text in x_ticks.items()],
        "y_ticks": [(100 * (1 - share), text) for share, text in y_ticks.items()],
    }

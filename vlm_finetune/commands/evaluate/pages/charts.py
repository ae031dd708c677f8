"""Lines, placed for an SVG chart."""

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
    name: str
    points: Any
    colour: int
    is_dashed: bool = False


def loss_chart(runs: Mapping[str, Sequence[dict[str, Any]]]) -> dict[str, Any] | None:
    """From each run's `metrics.jsonl`, by its name. Each point of a long run is the mean of several steps."""
    lines = []
    for number, (run, metrics) in enumerate(runs.items()):
        for key, kind in (("loss", "training"), ("val_loss", "validation")):
            if points := [(line["step"], line[key]) for line in metrics if line.get(key) is not None]:
                means = [part.mean(axis=0) for part in np.array_split(np.array(points), min(MOST_POINTS, len(points)))]
                is_validation = kind == "validation"
                colour = number if len(runs) > 1 else int(is_validation)
                lines.append(Line(f"{run} {kind}".strip(), np.stack(means), colour, is_validation))
    if not lines:
        return None
    every = np.concatenate([line.points for line in lines])
    last, (low, high) = ceil(every[:, 0].max()), (min(every[:, 1].min(), 0), max(every[:, 1].max(), 0))
    strides = (first * 10**power for power in count() for first in (1, 2, 5))
    steps = range(0, last + 1, next(stride for stride in strides if last <= 8 * stride))
    span = high - low or 1.0  # GRPO's loss goes below zero
    placed = [replace(line, points=(line.points - [0, low]) / [last, span]) for line in lines]
    losses = {share: f"{low + span * share:.2f}" for share in _QUARTERS}
    return _chart(placed, "optimizer step", {step / last: f"{step:,}" for step in steps}, losses)


def kept_chart(kept: Sequence[Kept]) -> dict[str, Any] | None:
    if not kept:
        return None
    values = [
        {"Accuracy": each.accuracy} | {name: own for name, own in each.scores.items() if is_share(name)}
        for each in kept
    ]
    lines = []
    for colour, name in enumerate(values[0]):
        points = [(each.share, own[name]) for each, own in zip(kept, values, strict=True) if own[name] is not None]
        lines.append(Line(label(name), np.array(points), colour))
    shares = {share: f"{share:.0%}" for share in _QUARTERS}
    return _chart(lines, "share of answers kept, the most confident first", shares, shares)


def _chart(lines: list[Line], title: str, across: dict[float, str], up: dict[float, str]) -> dict[str, Any]:
    """Points and ticks come as shares of each axis."""
    scale, origin = [WIDTH, -HEIGHT], [0, HEIGHT]
    return {
        "width": WIDTH,
        "height": HEIGHT,
        "title": title,
        "lines": [replace(line, points=(line.points * scale + origin).round(1).tolist()) for line in lines],
        "across": [(round(WIDTH * share, 1), text) for share, text in across.items()],
        "up": [(HEIGHT * (1 - share), text) for share, text in up.items()],
    }

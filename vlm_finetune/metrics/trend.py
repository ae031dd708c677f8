"""Tells from a run's `metrics.jsonl` whether the model was still improving when training stopped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Metrics = Sequence[Mapping[str, Any]]

LEAST_VALIDATION_FALL = 0.03
LEAST_TRAINING_FALL = 0.05
"""A loss counts as falling if it has lost this share of its value."""
LEAST_STEPS = 8
"""The training loss of fewer steps shows no trend."""
SMALL_LOSS = 0.02
"""A loss below this has nothing left to gain, even if it still falls."""
MEMORISING_RATIO = 1.5
"""If the loss on the scored rows is this many times the training loss, a further fall only learns rows by heart."""


def falling_loss(metrics: Metrics, scored_loss: float | None) -> str | None:
    """Return words that say how the loss was still falling at the last step, or None if nothing shows that.

    The validation loss decides if it was measured often enough. Otherwise the training loss does, but only if
    `scored_loss`, the same loss on the evaluated rows, shows that the model is not just learning its rows by heart.
    """
    validations = {line["step"]: line["val_loss"] for line in metrics if line.get("val_loss") is not None}
    if validations:
        last = max(validations)
        if validations[last] > min(validations.values()) or validations[last] < SMALL_LOSS:
            return None
        # Over the very last steps every loss is flat, because the learning rate is near zero there.
        earlier = [step for step in validations if last / 2 <= step <= last * 3 / 4]
        if earlier:
            before, after = validations[earlier[-1]], validations[last]
            fall = f"the validation loss fell from {before:.3g} to {after:.3g} after step {earlier[-1]}"
            return fall if after < (1 - LEAST_VALIDATION_FALL) * before else None
    return None if scored_loss is None else _falling_training_loss(metrics, scored_loss)


def _falling_training_loss(metrics: Metrics, scored_loss: float) -> str | None:
    """Fit a line to the losses of the second half of the run, and describe its fall if that is more than noise.

    The line runs over the sum of the learning rates so far, and not over the steps. So a rate that decays to zero
    does not make a falling loss look flat.
    """
    lines = [line for line in metrics[len(metrics) // 2 :] if line.get("loss") is not None and line.get("lr")]
    if len(lines) < LEAST_STEPS:
        return None
    rates = np.cumsum([line["lr"] for line in lines])
    progress = (rates - rates[0]) / (rates[-1] - rates[0])
    (change, before), covariance = np.polyfit(progress, [line["loss"] for line in lines], 1, cov=True)
    after = before + change
    is_falling = -change > max(LEAST_TRAINING_FALL * before, 2 * np.sqrt(covariance[0, 0]))
    if not is_falling or after < SMALL_LOSS or scored_loss > MEMORISING_RATIO * after:
        return None
    return f"the training loss fell from about {before:.2g} to {after:.2g} after step {lines[0]['step']}"

"""Estimates how long the remaining training steps will take."""

from collections import deque
from statistics import fmean

RECENT_STEPS = 20


class TimeLeft:
    """Counts the vision tower's time apart from the rest, since it ends once the features of all images are stored.

    The first epoch can take several times as long as a later one, so the mean time of a step would mislead.
    """

    def __init__(self, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._steps = 0
        self._other_seconds = 0.0
        self._recent_tower_seconds: deque[float] = deque(maxlen=RECENT_STEPS)

    def add_step(self, seconds: float, tower_seconds: float) -> None:
        """Record a step that took `seconds`, of which `tower_seconds` went into encoding and storing images."""
        if self._steps == self._steps_per_epoch:  # from here on, the stored features are used
            self._recent_tower_seconds.clear()
        self._steps += 1
        self._other_seconds += seconds - tower_seconds
        self._recent_tower_seconds.append(tower_seconds)

    def seconds(self, steps_left: int, stores_features: bool) -> float:
        """Return the estimate for the remaining steps. At least one step must have been recorded."""
        steps_with_tower = steps_left
        if stores_features and self._steps <= self._steps_per_epoch:
            steps_with_tower = min(steps_left, self._steps_per_epoch - self._steps)
        return steps_left * self._other_seconds / self._steps + steps_with_tower * fmean(self._recent_tower_seconds)

"""What the models have made of the rows, before it is scored."""

from dataclasses import dataclass, field

from vlm_finetune.data.row import Generation, Row
from vlm_finetune.metrics.tallies import Tally


@dataclass(frozen=True)
class Outputs:
    """One model's."""

    answers: dict[int, Generation]
    """By the place of the row, with their tool calls parsed. Plain text, which asks nothing, has none."""
    loss: Tally
    doubts: dict[int, float] = field(default_factory=dict)
    """By place: the most by which the model's likeliest token beats the reference's own, in probability."""
    preferences: dict[int, bool] = field(default_factory=dict)
    """By the place of a pair: whether the model finds its chosen answer the likelier."""
    rewards: dict[int, float] = field(default_factory=dict)
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """By place: the values of the user's metrics, by name."""


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    base: Outputs
    tuned: Outputs
    max_new_tokens: int

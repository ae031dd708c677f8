"""Says which one score ranks models on some rows, before any model has answered them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.row import Row
from vlm_finetune.metrics.references import scorable
from vlm_finetune.metrics.score import score_empty_answers


class LeadingScore(NamedTuple):
    """Contains the name of a score, which --monitor takes too, and whether its best value is the lowest or highest."""

    name: str
    mode: Literal["min", "max"]


def leading_score(rows: Iterable[Row]) -> LeadingScore:
    """Return the built-in score that suits these rows best. It is the loss if they have no answers to generate."""
    name = next(iter(score_empty_answers(list(scorable(rows).values())).leading), "loss")
    return LeadingScore(name, "min" if name in LOWER_IS_BETTER else "max")

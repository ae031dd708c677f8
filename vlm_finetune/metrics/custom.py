"""Loads and calls the metrics that the user has written."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import signature
from typing import Any

from vlm_finetune.metrics.tallies import is_reserved
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.user_code import load_function

Metric = Callable[[str, str], float]
"""A function that takes an answer and its reference, and returns a number."""


def named_metrics(metrics: Any, references: Any) -> dict[str, Metric]:
    """Return the user's metrics by name, or raise a `UserError` if one cannot be used.

    `metrics` maps names to functions. `references` is one `FILE.py:FUNCTION` or a list of them, and each of those is
    named after its function.
    """
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(metrics[name]) for name in metrics
    ):
        raise UserError('metrics must map names to functions, as in {"mine": lambda answer, reference: 0.0}.')
    found = dict(metrics)
    for reference in map(str, references if isinstance(references, list | tuple) else filter(None, [references])):
        name = reference.rpartition(":")[2]
        if name in found:
            raise UserError(f"Two metrics are named {name}. Give one of the functions another name.")
        found[name] = load_function(reference, "--metric")
    refuse_taken(filter(is_reserved, found))
    for name, metric in found.items():
        try:
            signature(metric).bind("answer", "reference")
        except TypeError as error:
            raise UserError(f"The metric {name} must take (answer, reference): {error}.") from error
        except ValueError:  # a built-in function, which has no signature to check
            continue
    return found


def refuse_taken(names: Iterable[str]) -> None:
    """Raise a `UserError` if there is any name, since these are names that built-in scores already have."""
    for name in names:
        raise UserError(f"There is a built-in score named {name}. Give your metric another name.")


def metric_value(name: str, metric: Metric, answer: str, references: Sequence[str]) -> float:
    """Call a user's metric on one answer, and return its highest value over the references."""

    def value(reference: str) -> float:
        call = f"The metric {name}, given the answer {answer[:80]!r} and the reference {reference[:80]!r},"
        try:
            number = float(metric(answer, reference))
        except Exception as error:
            raise UserError(f"{call} gave no number: {type(error).__name__}: {first_line(error)}") from error
        if not math.isfinite(number):
            raise UserError(f"{call} gave {number}. Return a finite number.")
        return number

    return max(map(value, references))

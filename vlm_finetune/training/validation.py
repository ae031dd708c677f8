"""Adds up the loss and the objective's metrics of a validation, over all rows and for each dataset of a mix."""

from dataclasses import dataclass, field
from statistics import fmean

import torch

from vlm_finetune.data.batch import StepBatch
from vlm_finetune.data.splits import Split
from vlm_finetune.training.objectives.base import Objective
from vlm_finetune.utils.ranks import gather, sum_over_ranks


@dataclass
class _Sums:
    """Contains the running totals of one dataset."""

    loss: torch.Tensor
    denominator: int = 0
    tokens: int = 0
    rows: int = 0
    means: dict[str, float] = field(default_factory=dict)
    """The objective's metrics, each of which is a mean over the rows."""


class ValidationSums:
    """Collects the steps of one validation, and computes its metrics.

    Each step must have rows of only one dataset, and a dataset's steps must follow each other. Every rank must make
    the same calls.
    """

    def __init__(self, split: Split, objective: Objective, device: torch.device) -> None:
        self._index, self._objective, self._device = split.index, objective, device
        self._by_dataset: dict[str | None, _Sums] = {}

    def begin(self, step: StepBatch) -> None:
        """Note which dataset the step belongs to. Call this before the objective sees the step."""
        name = self._index.row(step.row_numbers[0]).dataset
        if name not in self._by_dataset:
            self._close_dataset()
            self._by_dataset[name] = self._current = _Sums(torch.zeros((), device=self._device))

    def add(self, step: StepBatch, losses: list[torch.Tensor]) -> None:
        """Add a step, with the summed loss of each of this rank's micro-batches."""
        for loss in losses:
            self._current.loss += loss.to(self._device)
        self._current.denominator += self._objective.denominator(step)
        self._current.tokens += step.supervised_tokens
        self._current.rows += len(step.row_numbers)

    def metrics(self) -> dict[str, float]:
        """Return the metrics over all rows, and in a mix also those of each dataset, as `METRIC/DATASET`."""
        self._close_dataset()
        metrics = _metrics_of(list(self._by_dataset.values()))
        for name, sums in self._by_dataset.items():
            metrics |= {f"{key}/{name}": value for key, value in _metrics_of([sums]).items() if name}
        return metrics

    def _close_dataset(self) -> None:
        """Sum the current dataset's loss over the ranks, and take the objective's metrics for its steps."""
        if self._by_dataset:
            total = sum_over_ranks(self._device, loss=self._current.loss)["loss"]
            self._current.loss = torch.tensor(total, dtype=torch.float64)
            self._current.means = self._objective.metrics(gather)


def _metrics_of(datasets: list[_Sums]) -> dict[str, float]:
    """Return the metrics of these datasets together. The objective's means are weighted by the numbers of rows."""
    loss = sum(sums.loss.item() for sums in datasets) / sum(sums.denominator for sums in datasets)
    metrics = {"loss": loss, "supervised_tokens": sum(sums.tokens for sums in datasets)}
    for key in dict.fromkeys(key for sums in datasets for key in sums.means):
        reporting = [sums for sums in datasets if key in sums.means]
        means = [sums.means[key] for sums in reporting]
        metrics[key] = fmean(means, [sums.rows for sums in reporting]) if len(reporting) > 1 else means[0]
    return metrics

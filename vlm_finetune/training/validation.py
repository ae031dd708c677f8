"""One validation's figures: over all its rows, and in a mixed run for each dataset too."""

from dataclasses import dataclass, field
from statistics import fmean

import torch

from vlm_finetune.data.batch import StepBatch
from vlm_finetune.data.splits import Split
from vlm_finetune.training.objectives.base import Objective
from vlm_finetune.utils.ranks import gather, sum_over_ranks


@dataclass
class _Sums:
    loss: torch.Tensor
    denominator: int = 0
    tokens: int = 0
    rows: int = 0
    means: dict[str, float] = field(default_factory=dict)
    """The objective's own figures, each a mean over the rows."""


class ValidationSums:
    """Each step is of one dataset, and they come in order. Every rank must make the same calls."""

    def __init__(self, split: Split, objective: Objective, device: torch.device) -> None:
        self._index, self._objective, self._device = split.index, objective, device
        self._by_dataset: dict[str | None, _Sums] = {}

    def begin(self, step: StepBatch) -> None:
        """Before the objective sees the step."""
        if (name := self._index.row(step.row_numbers[0]).dataset) not in self._by_dataset:
            self._close_dataset()
            self._by_dataset[name] = self._current = _Sums(torch.zeros((), device=self._device))

    def add(self, step: StepBatch, losses: list[torch.Tensor]) -> None:
        for loss in losses:
            self._current.loss += loss.to(self._device)
        self._current.denominator += self._objective.denominator(step)
        self._current.tokens += step.supervised_tokens
        self._current.rows += len(step.row_numbers)

    def figures(self) -> dict[str, float]:
        self._close_dataset()
        figures = _figures_of(list(self._by_dataset.values()))
        for name, own in self._by_dataset.items():
            figures |= {f"{key}/{name}": value for key, value in _figures_of([own]).items() if name}
        return figures

    def _close_dataset(self) -> None:
        if self._by_dataset:
            total = sum_over_ranks(self._device, loss=self._current.loss)["loss"]
            self._current.loss = torch.tensor(total, dtype=torch.float64)
            self._current.means = self._objective.metrics(gather)


def _figures_of(datasets: list[_Sums]) -> dict[str, float]:
    loss = sum(each.loss.item() for each in datasets) / sum(each.denominator for each in datasets)
    figures = {"loss": loss, "supervised_tokens": sum(each.tokens for each in datasets)}
    for key in dict.fromkeys(key for each in datasets for key in each.means):
        having = [each for each in datasets if key in each.means]
        means = [each.means[key] for each in having]
        figures[key] = fmean(means, [each.rows for each in having]) if len(having) > 1 else means[0]
    return figures

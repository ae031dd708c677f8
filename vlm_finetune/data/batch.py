"""What the DataModule hands to the LightningModule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.partition import PassLimits
from vlm_finetune.data.row import Row
from vlm_finetune.utils.ranks import to_device


@dataclass
class Labels:
    """Where loss is taken. Padding has no entry here, whatever its token is."""

    positions: Tensor
    """Indices into the micro-batch's tokens, flattened."""
    targets: Tensor
    shared: Tensor
    """For each label of each row, its place in those two, which hold it once where rows share a prefix."""
    sizes: list[int]
    """How many labels each row has."""

    @classmethod
    def of(cls, rows: Sequence[EncodedRow], places: Sequence[NDArray[np.int64]]) -> Self:
        """`places[r][i]` is where token `i` of row `r` lies among the micro-batch's tokens."""
        pairs = []
        for row, place in zip(rows, places, strict=True):
            positions, targets = row.labels()
            pairs.append(np.stack([place[positions], targets]))
        (positions, targets), shared = np.unique(np.concatenate(pairs, axis=1), axis=1, return_inverse=True)
        sizes = [pair.shape[1] for pair in pairs]
        return cls(torch.tensor(positions), torch.tensor(targets), torch.tensor(shared.ravel()), sizes)

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each distinct label to one for each label of each row."""
        return values.index_select(0, self.shared.to(values.device))

    def by_row(self, values: Tensor) -> Sequence[Tensor]:
        return values.split(self.sizes)

    @classmethod
    def of_padded(cls, rows: Sequence[EncodedRow], width: int) -> Self:
        """In a batch that is padded on the right. For a seq2seq model, in the decoder's batch."""
        return cls.of(rows, [n * width + np.arange(len(row)) - row.source_length for n, row in enumerate(rows)])


@dataclass
class MicroBatch:
    """The rows of one forward pass."""

    rows: list[EncodedRow]
    inputs: dict[str, Tensor]
    """Arguments of the model's forward pass."""
    labels: Labels
    is_filler: bool = False
    """A pass of zero weight, which keeps this rank in step with the others."""
    row_numbers: list[int] = field(default_factory=list)
    """In the index. A pair has one, and two `rows`."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """What the objective has worked out before the pass, such as the reference's log-probabilities."""
    temperature: float = 1.0
    """Divides the logits."""

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        self.inputs = {name: function(value) for name, value in self.inputs.items()}
        own = self.labels
        self.labels = Labels(function(own.positions), function(own.targets), function(own.shared), own.sizes)

    def to(self, device: torch.device) -> Self:
        self.map_tensors(lambda tensor: to_device(tensor, device))
        return self

    def pin_memory(self) -> None:
        self.map_tensors(Tensor.pin_memory)


class Collator(Protocol):
    def __call__(self, rows: list[EncodedRow]) -> MicroBatch: ...


@dataclass
class StepBatch:
    """One rank's share of an optimizer step."""

    micro_batches: list[MicroBatch]
    supervised_tokens: int
    """Over all ranks, like `tokens` and `row_numbers`."""
    tokens: int
    row_numbers: list[int]
    recurring_images: set[str] = field(default_factory=set)
    """Digests of this rank's images that the run meets again in a later step."""
    prompts: dict[int, Row] = field(default_factory=dict)
    """Where answers are still to be drawn, there are no passes yet. These are this rank's rows, by their places."""
    limits: PassLimits = field(default_factory=PassLimits)

    def pin_memory(self) -> Self:
        for micro_batch in self.micro_batches:
            micro_batch.pin_memory()
        return self

    def to(self, *_: Any, **__: Any) -> Self:
        """Stays where it is: each micro-batch moves when its turn comes."""
        return self


@dataclass(frozen=True)
class BatchPlan:
    """The batches that a LightningModule asks for, once it knows its fast path, its memory and its checkpoint."""

    collator: Collator | None = None
    """None for the stock padded batches."""
    packed: bool = False
    shares_prefixes: bool = False
    in_lockstep: bool = False
    pass_tokens: int | None = None
    """The token budget that has been found to fit the device."""
    fits_groups: bool | None = None
    """The order of a resumed run, whose epoch would otherwise repeat some rows and miss others."""

"""Defines the batches that the data module hands to the LightningModule.

A `StepBatch` is one rank's share of an optimizer step. It contains one `MicroBatch` for each forward pass.
"""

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
    """Contains the positions of a micro-batch that carry loss, and the token that each must predict.

    This is the sparse form of transformers' `labels`, already shifted by one. A token that would have the label -100
    there has no entry here. If rows share a prefix, a label in that prefix is stored only once.
    """

    positions: Tensor
    """Indices into the micro-batch's flattened tokens. Shape: (distinct labels,)."""
    targets: Tensor
    """The token id that each position must predict. Shape: (distinct labels,)."""
    shared: Tensor
    """For each label of each row, its index in `positions` and `targets`. Shape: (labels of all rows,)."""
    sizes: list[int]
    """How many labels each row has."""

    @classmethod
    def of(cls, rows: Sequence[EncodedRow], token_positions: Sequence[NDArray[np.int64]]) -> Self:
        """Collect the labels of these rows. Token `i` of row `r` lies at `token_positions[r][i]` in the batch."""
        pairs = []
        for row, in_batch in zip(rows, token_positions, strict=True):
            positions, targets = row.labels()
            pairs.append(np.stack([in_batch[positions], targets]))
        (positions, targets), shared = np.unique(np.concatenate(pairs, axis=1), axis=1, return_inverse=True)
        sizes = [pair.shape[1] for pair in pairs]
        return cls(torch.tensor(positions), torch.tensor(targets), torch.tensor(shared.ravel()), sizes)

    @classmethod
    def of_padded(cls, rows: Sequence[EncodedRow], width: int) -> Self:
        """Collect the labels of rows that are padded on the right. For a seq2seq model, `width` is the decoder's."""
        return cls.of(rows, [n * width + np.arange(len(row)) - row.source_length for n, row in enumerate(rows)])

    def spread(self, values: Tensor) -> Tensor:
        """Expand `values` from shape (distinct labels, ...) to shape (labels of all rows, ...)."""
        return values.index_select(0, self.shared.to(values.device))

    def by_row(self, values: Tensor) -> Sequence[Tensor]:
        """Split `values` of shape (labels of all rows, ...) into one tensor for each row."""
        return values.split(self.sizes)


@dataclass
class MicroBatch:
    """Contains the rows of one forward pass."""

    rows: list[EncodedRow]
    inputs: dict[str, Tensor]
    """The arguments of the model's forward pass, such as `input_ids` of shape (rows, length) and `pixel_values`."""
    labels: Labels
    is_filler: bool = False
    """True for a pass without loss, which only keeps this rank in step with the others."""
    row_numbers: list[int] = field(default_factory=list)
    """The rows' numbers in the index. A preference pair has one number, and two entries in `rows`."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """What the objective has computed before the pass, such as the reference model's log-probabilities."""
    temperature: float = 1.0
    """The logits are divided by this number."""

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace each tensor of the inputs and the labels with `function(tensor)`."""
        # A user's collate_fn may return other values too, such as a list of image sizes.
        self.inputs = {
            name: function(value) if torch.is_tensor(value) else value for name, value in self.inputs.items()
        }
        old = self.labels
        self.labels = Labels(function(old.positions), function(old.targets), function(old.shared), old.sizes)

    def to(self, device: torch.device) -> Self:
        self.map_tensors(lambda tensor: to_device(tensor, device))
        return self

    def pin_memory(self) -> None:
        self.map_tensors(Tensor.pin_memory)


class Collator(Protocol):
    """Turns encoded rows into the batch for one forward pass."""

    def __call__(self, rows: list[EncodedRow]) -> MicroBatch: ...


@dataclass
class StepBatch:
    """Represents one rank's share of an optimizer step."""

    micro_batches: list[MicroBatch]
    supervised_tokens: int
    """The number of tokens that carry loss in this step, over all ranks."""
    tokens: int
    """The number of tokens in this step without padding, over all ranks."""
    row_numbers: list[int]
    """The numbers in the index of this step's rows, over all ranks."""
    recurring_images: set[str] = field(default_factory=set)
    """The digests of this rank's images that a later step needs again."""
    prompts: dict[int, Row] = field(default_factory=dict)
    """For an objective that generates answers: this rank's rows, by their positions in `row_numbers`.

    `micro_batches` is then empty until the objective has filled it.
    """
    limits: PassLimits = field(default_factory=PassLimits)
    has_local_counts: bool = False
    """True if `supervised_tokens` and `tokens` are this rank's alone, and have yet to be summed over the ranks.

    That is the case with `data.collate_fn`, whose labels only the rank that called it knows.
    """

    def pin_memory(self) -> Self:
        for micro_batch in self.micro_batches:
            micro_batch.pin_memory()
        return self

    def to(self, *_: Any, **__: Any) -> Self:
        """Leave the step on the CPU when Lightning asks to move it. Each micro-batch moves before its own pass."""
        return self


@dataclass(frozen=True)
class BatchPlan:
    """Describes the kind of micro-batch that a model needs. The defaults describe the stock padded batch."""

    collator: Collator | None = None
    """The fast path's collator, or None for `StockCollator`."""
    packed: bool = False
    """True if the rows of a pass form one sequence, without padding."""
    shares_prefixes: bool = False
    """True if a pass computes a prefix only once when several of its rows begin with it."""
    pass_tokens: int | None = None
    """The most tokens in one pass that were found to fit the device, or None to follow the settings."""

"""How the next token is chosen. The same code chooses on every path and every device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, isfinite, isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_finetune.utils.errors import UserError


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0
    schema: dict[str, Any] | None = None
    """A JSON schema that the answer must fit."""

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise UserError(f"The token limit must be 1 or more, not {self.max_new_tokens}.")
        if not (isfinite(self.temperature) and self.temperature >= 0):
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not 0 <= self.top_p <= 1:
            raise UserError(f"top_p must be from 0 to 1, not {self.top_p}.")


def noise_of(seed: int, number: int) -> np.random.Generator:
    """For one draw of one row, and nothing else."""
    return np.random.default_rng([seed % 2**64, number])


def draw(logits: Tensor, samplings: Sequence[Sampling], noises: Sequence[np.random.Generator]) -> Tensor:
    """A token for each row of `logits`, by the Gumbel-max trick: first a block of the vocabulary, then a token in it.

    That takes the square root of the vocabulary in noise. One number and the cumulative sum would take less, but
    rounding, which differs between batches, would then move a draw from one rare token to the next.
    """
    width = isqrt(logits.shape[1]) + 1
    blocks = ceil(logits.shape[1] / width)
    temperatures = logits.new_tensor([each.temperature for each in samplings]).clamp(min=1e-30)[:, None]
    weights = logits.new_zeros(len(logits), blocks * width)
    torch.sub(logits, logits.amax(1, keepdim=True), out=(real := weights[:, : logits.shape[1]]))
    real.div_(temperatures).exp_()
    for row, sampling in enumerate(samplings):
        if sampling.top_p < 1:
            _keep_nucleus(weights[row], sampling.top_p)
    gumbel = np.stack([noise.gumbel(size=blocks + width) for noise in noises]).astype(np.float32)
    of_blocks, of_tokens = torch.from_numpy(gumbel).to(logits.device).split([blocks, width], 1)
    weights = weights.view(-1, blocks, width)
    block = (weights.sum(2).log() + of_blocks).argmax(1)
    return block * width + (weights[torch.arange(len(block)), block].log() + of_tokens).argmax(1)


def _keep_nucleus(weights: Tensor, share: float) -> None:
    """The likeliest tokens stay, until they hold `share` of the whole."""
    ordered = weights.sort(descending=True).values
    sums = ordered.cumsum(0)
    weights.masked_fill_(weights < ordered[(sums < share * sums[-1]).sum()], 0)

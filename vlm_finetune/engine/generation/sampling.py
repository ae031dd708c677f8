"""Chooses the next token. The fast decoder and transformers' `generate` both use this code, on every device."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, isfinite, isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_finetune.engine.generation.choices import Choices
from vlm_finetune.utils.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """Contains the settings that say how an answer is generated. A value out of range raises `UserError`."""

    max_new_tokens: int
    temperature: float = 0.0
    """At 0, the likeliest token is always chosen (greedy decoding)."""
    top_p: float = 1.0
    """Nucleus sampling: only the likeliest tokens that together have this probability can be drawn."""
    seed: int = 0
    schema: dict[str, Any] | None = None
    """A JSON schema that the answer must fit."""
    choices: Choices | None = None
    """If given, the answer is the likeliest of these, and the settings above have no effect."""
    stop: tuple[str, ...] = ()
    """The answer ends before the first of these texts."""
    with_confidence: bool = False
    """Whether a user gets the confidence. Only then do a JSON answer's fields get one, and is a server asked for it."""

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise UserError(f"The token limit must be 1 or more, not {self.max_new_tokens}.")
        if not (isfinite(self.temperature) and self.temperature >= 0):
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not 0 <= self.top_p <= 1:
            raise UserError(f"top_p must be from 0 to 1, not {self.top_p}.")


def rng_for_answer(seed: int, number: int) -> np.random.Generator:
    """Return the random generator for answer `number` to one row.

    Each answer has its own generator, so it does not depend on the other answers in its batch.
    """
    return np.random.default_rng([seed % 2**64, number])


def draw(logits: Tensor, samplings: Sequence[Sampling], rngs: Sequence[np.random.Generator]) -> Tensor:
    """Sample one token for each row of `logits` [rows, vocabulary], and return the token ids [rows].

    This uses the Gumbel-max trick twice: first to pick a block of the vocabulary, then a token in that block. A row
    therefore needs only about 2 * sqrt(vocabulary) random numbers. One random number and a cumulative sum would need
    fewer, but rounding differs between batches, and would then move a draw from one rare token to the next.
    """
    rows, vocabulary_size = logits.shape
    width = isqrt(vocabulary_size) + 1
    blocks = ceil(vocabulary_size / width)
    temperatures = logits.new_tensor([sampling.temperature for sampling in samplings]).clamp(min=1e-30)[:, None]

    # Probabilities that are not normalised, padded with zeros to whole blocks.
    weights = logits.new_zeros(rows, blocks * width)
    unpadded = weights[:, :vocabulary_size]
    torch.sub(logits, logits.amax(1, keepdim=True), out=unpadded)
    unpadded.div_(temperatures).exp_()
    for row, sampling in enumerate(samplings):
        if sampling.top_p < 1:
            _keep_nucleus(weights[row], sampling.top_p)

    gumbel = np.stack([rng.gumbel(size=blocks + width) for rng in rngs]).astype(np.float32)
    block_noise, token_noise = torch.from_numpy(gumbel).to(logits.device).split([blocks, width], 1)
    weights = weights.view(-1, blocks, width)
    block = (weights.sum(2).log() + block_noise).argmax(1)
    token_in_block = (weights[torch.arange(rows), block].log() + token_noise).argmax(1)
    return block * width + token_in_block


def _keep_nucleus(weights: Tensor, top_p: float) -> None:
    """Set all `weights` [vocabulary] to zero, in place, except the largest that make up `top_p` of their sum."""
    ordered = weights.sort(descending=True).values
    sums = ordered.cumsum(0)
    weights.masked_fill_(weights < ordered[(sums < top_p * sums[-1]).sum()], 0)

"""Computes the log-probabilities of given tokens in chunks, so that the logits of all positions never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**25
"""The most logits in one chunk: 128 MB in fp32."""
_LARGEST_SLOPE = 32
"""The size to which each position's gradient at the logits is scaled.

It is high enough that fp16 keeps the small entries, and low enough not to overflow with any head's weights.
"""

Head = Callable[[Tensor], Tensor]
"""Turns hidden states of shape (positions, hidden size) into logits of shape (positions, vocabulary)."""


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    """Return `log softmax(logits)[target]` in fp32, for logits of (positions, vocabulary) and a target for each."""
    return -cross_entropy(logits.float(), targets.to(logits.device), reduction="none")


def chunked_log_probs(hidden: Tensor, head: Head, targets: Tensor, chunk_rows: int, head_is_frozen: bool) -> Tensor:
    """Return `log_probs_of(head(hidden), targets)`, computing the logits of `chunk_rows` positions at a time.

    `hidden` is (positions, hidden size). `targets` and the result are (positions,).
    """

    def chunk_log_probs(states: Tensor, targets: Tensor) -> Tensor:
        return log_probs_of(head(states), targets)

    chunks = list(zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True))
    if not torch.is_grad_enabled() or (len(chunks) == 1 and not head_is_frozen):
        return torch.cat([chunk_log_probs(*chunk) for chunk in chunks])
    if not head_is_frozen:
        return torch.cat([checkpoint(chunk_log_probs, *chunk, use_reentrant=False) for chunk in chunks])
    # Each chunk's gradient is taken while its logits exist, so that they are neither kept nor computed again.
    log_probs, directions, factors = zip(*(_with_gradient(head, *chunk) for chunk in chunks), strict=True)
    return _KnownGradient.apply(hidden, torch.cat(log_probs), torch.cat(directions), torch.cat(factors))


def _with_gradient(head: Head, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' log-probabilities, and the gradient of each with respect to its hidden state.

    The gradient is `direction * factor`. The results' shapes are (positions,), (positions, hidden size) and
    (positions,). The factor is kept apart in fp32, so that a small gradient does not underflow in 16 bits.

    At the logits, the gradient is `one_hot(target) - softmax(logits)`. It is computed in one buffer here, where
    autograd would fill three.
    """
    states = states.detach().requires_grad_()
    logits = head(states)
    targets = targets.to(logits.device)[:, None]
    log_probs = logits.detach().log_softmax(-1, dtype=torch.float32)
    chosen = log_probs.gather(1, targets)
    factors = chosen.expm1().clamp(max=-1e-6) / _LARGEST_SLOPE  # (p - 1) / slope, which is negative
    grad_logits = log_probs.exp_().scatter_add_(1, targets, -torch.ones_like(chosen)).div_(factors)
    (directions,) = torch.autograd.grad(logits, states, grad_logits.to(logits.dtype))
    return chosen[:, 0], directions, -factors[:, 0]


class _KnownGradient(torch.autograd.Function):
    """Connects log-probabilities to their hidden states in autograd's graph, by the gradient of `_with_gradient`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, log_probs: Tensor, directions: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(directions, factors)
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        directions, factors = ctx.saved_tensors
        scales = (grad_output * factors).to(directions.device)
        return (directions * scales[:, None]).to(directions.dtype), None, None, None

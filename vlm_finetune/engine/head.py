"""The log-probabilities of chosen tokens, without ever holding all of their logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**25
"""The most logits in one chunk: 128 MB in fp32."""
_LARGEST_SLOPE = 32  # high enough that fp16 keeps a row's small ones, and low enough for any head's weights

Head = Callable[[Tensor], Tensor]


def log_probs_of(logits: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy(logits.float(), targets.to(logits.device), reduction="none")


def chunked_log_probs(hidden: Tensor, head: Head, targets: Tensor, chunk_rows: int, head_is_frozen: bool) -> Tensor:
    """`hidden` has one row for each target."""

    def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
        return log_probs_of(head(states), targets)

    chunks = list(zip(hidden.split(chunk_rows), targets.split(chunk_rows), strict=True))
    if not torch.is_grad_enabled() or (len(chunks) == 1 and not head_is_frozen):
        return torch.cat([of_chunk(*chunk) for chunk in chunks])
    if not head_is_frozen:
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
    # Each chunk's gradient is taken while its logits exist, so that they are neither kept nor computed again.
    known = zip(*(_with_gradient(head, *chunk) for chunk in chunks), strict=True)
    return _KnownGradient.apply(hidden, *map(torch.cat, known))


def _with_gradient(head: Head, states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities, and each one's gradient as a direction and a factor.

    At the logits it is the target less the softmax. That is made in one buffer, where autograd would fill three.
    """
    logits = head(states := states.detach().requires_grad_())
    targets, log_chances = targets.to(logits.device)[:, None], logits.detach().log_softmax(-1, dtype=torch.float32)
    chosen = log_chances.gather(1, targets)
    factors = chosen.expm1().clamp(max=-1e-6) / _LARGEST_SLOPE
    of_logits = log_chances.exp_().scatter_add_(1, targets, -torch.ones_like(chosen)).div_(factors)
    (directions,) = torch.autograd.grad(logits, states, of_logits.to(logits.dtype))
    return chosen[:, 0], directions, -factors[:, 0]


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, log_probs: Tensor, directions: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(directions, factors)
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        directions, factors = ctx.saved_tensors
        return (directions * (upstream * factors).to(directions.device)[:, None]).to(directions.dtype), None, None, None

"""The loss, with logits only where there is a label and never all of them at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from vlm_finetune.data.batch import Labels

CHUNK_LOGITS = 2**25
"""The most logits in one chunk: 128 MB in fp32."""

Head = Callable[[Tensor], Tensor]


def weighted_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    losses = cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
    return (losses * weights.to(logits.device)).sum()


def chunked_loss(
    hidden: Tensor, head: Head, labels: Labels, weight: float, chunk_rows: int, head_is_frozen: bool
) -> Tensor:
    """`weight` times the summed loss. `hidden` has one row for each label."""

    def chunk_loss(states: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return weighted_loss(head(states), targets, weights)

    chunks = list(
        zip(*(each.split(chunk_rows) for each in (hidden, labels.targets, labels.counts * weight)), strict=True)
    )
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return torch.stack([chunk_loss(*chunk) for chunk in chunks]).sum()
    if not head_is_frozen:
        return torch.stack([checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()
    # Each chunk's gradient is taken while its logits exist, so that they are neither kept nor computed again.
    losses, gradients = [], []
    for states, targets, weights in chunks:
        leaf = states.detach().requires_grad_()
        loss = chunk_loss(leaf, targets, weights)
        gradients.extend(torch.autograd.grad(loss, leaf))
        losses.append(loss.detach())
    total: Tensor = _KnownGradient.apply(hidden, torch.stack(losses).sum(), torch.cat(gradients))
    return total


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * upstream.to(gradient.device), None, None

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
    if not torch.is_grad_enabled() or (len(chunks) == 1 and not head_is_frozen):
        return torch.stack([chunk_loss(*chunk) for chunk in chunks]).sum()
    if not head_is_frozen:
        return torch.stack([checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()
    # Each chunk's gradient is taken while its logits exist, so that they are neither kept nor computed again.
    losses, gradients = [], []
    for states, targets, weights in chunks:
        leaf = states.detach().requires_grad_()
        loss, gradient = _loss_and_gradient(head(leaf), leaf, targets, weights)
        losses.append(loss)
        gradients.append(gradient)
    total: Tensor = _KnownGradient.apply(hidden, torch.stack(losses).sum(), torch.cat(gradients))
    return total


def _loss_and_gradient(logits: Tensor, states: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The loss's gradient is the softmax less the target. It is made in one buffer, where autograd would fill three."""
    targets, weights = (each.to(logits.device)[:, None] for each in (targets, weights))
    log_chances = logits.detach().log_softmax(-1, dtype=torch.float32)
    loss = -(log_chances.gather(1, targets) * weights).sum()
    of_logits = log_chances.exp_().scatter_add_(1, targets, -torch.ones_like(targets, dtype=torch.float32))
    (gradient,) = torch.autograd.grad(logits, states, of_logits.mul_(weights).to(logits.dtype))
    return loss, gradient


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * upstream.to(gradient.device), None, None

"""Makes gradients comparable: not zero, and small enough to keep for any model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

NamedGradients = dict[str, Tensor]

_SAMPLED_VALUES = 4096
_ADAPTER_SHARE = 0.1  # about how much an adapter adds to its layer's output, beside the size of the input
_NEGLIGIBLE = 0.01  # of all gradients' size. A key bias, for one, has a gradient of rounding noise alone.


@contextmanager
def nonzero_adapters(network: nn.Module) -> Iterator[None]:
    """A fresh adapter adds zero, which would hide any fault in it. Afterwards its zeros are back."""
    rng, filled = torch.Generator().manual_seed(0), []
    for layer in (module for module in network.modules() if isinstance(module, LoraLayer)):
        for name in layer.lora_A:
            size = _ADAPTER_SHARE / layer.scaling[name] / layer.r[name] ** 0.5
            for weight in (layer.lora_A[name].weight, layer.lora_B[name].weight):
                if weight.requires_grad and weight.numel() and not weight.any():
                    weight.data.copy_(size * torch.randn(weight.shape, generator=rng))
                    filled.append(weight)
    try:
        yield
    finally:
        for weight in filled:
            weight.data.zero_()


def sampled(gradients: NamedGradients, loss_scale: float = 1.0) -> NamedGradients:
    """Return evenly spaced values of each gradient, unscaled. The stride is odd, so that it meets every column."""
    return {
        name: each.flatten()[:: each.numel() // _SAMPLED_VALUES | 1].to("cpu", torch.float64) / loss_scale
        for name, each in gradients.items()
    }


def gradient_error(found: NamedGradients, expected: NamedGradients) -> float:
    """Return the relative error of the worst kind of weight, such as `q_proj`'s A in all layers.

    A sum over all kinds could hide that one. The error is infinite where `expected` is zero or not finite.
    """
    kinds: dict[str, Tensor] = {}
    for name in found.keys() | expected.keys():
        zeros = torch.zeros_like(found[name] if name in found else expected[name])
        own, wanted = found.get(name, zeros), expected.get(name, zeros)
        sums = torch.stack([(own - wanted).square().sum(), wanted.square().sum(), torch.tensor(len(zeros))])
        kind = re.sub(r"\d+", "", name)
        kinds[kind] = kinds.get(kind, 0) + sums
    errors, sizes, counts = torch.stack([torch.zeros(3), *kinds.values()]).T
    if not 0 < sizes.sum() < torch.inf:
        return torch.inf
    floors = _NEGLIGIBLE**2 * sizes.sum() / counts.sum() * counts.clamp(min=1)
    return (errors / sizes.maximum(floors)).max().sqrt().item()

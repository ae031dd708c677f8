"""Computes LoRA layers that share an input in as few operations as possible, for decoding.

A step of decoding has only a few tokens, so a GPU spends its time waiting for the next operation. The layers' matrices
A are therefore stacked, and their matrices B are joined into one block-diagonal matrix. As in `fused_lora`, the frozen
products are added to the adapters' output, and not the other way round.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from vlm_finetune.engine.kernels.fused_lora import is_4bit, product_dtype, weight_matrix


class JoinedLora:
    """Applies plain LoRA layers to one input, without gradients or dropout.

    It copies the adapters at its first call. So make a new one whenever they may have changed.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._bases = [layer.base_layer for layer in layers]

    def __call__(self, states: Tensor) -> list[Tensor]:
        """Return each layer's output, of shape (1, tokens, outputs), for an input of shape (1, tokens, inputs)."""
        if self._layers[0].disable_adapters or self._layers[0].merged:
            return [base(states) for base in self._bases]
        self._dtype = product_dtype(states)
        rows = states[0].to(self._dtype)
        down, up, sizes = self._adapters
        joined = linear(linear(rows, down), up)
        outputs = joined.split_with_sizes(sizes, 1)
        for base, output in zip(self._bases, outputs, strict=True):
            if is_4bit(base):  # bitsandbytes multiplies by the packed weights, which is faster than unpacking them
                output.add_(base(rows))
            else:
                output.addmm_(rows, weight_matrix(base, base.weight, self._dtype).T)
        if self._bias is not None:
            joined.add_(self._bias)
        return [output[None] for output in outputs]

    @cached_property
    def _adapters(self) -> tuple[Tensor, Tensor, list[int]]:
        """Return the joined matrices A and B, with each layer's scale in B, and each layer's number of outputs."""
        downs, ups = [], []
        for layer in self._layers:
            name = layer.active_adapters[0]
            downs.append(layer.lora_A[name].weight)
            ups.append(layer.lora_B[name].weight * layer.scaling[name])
        return torch.cat(downs).to(self._dtype), torch.block_diag(*ups).to(self._dtype), list(map(len, ups))

    @cached_property
    def _bias(self) -> Tensor | None:
        """Return the joined biases, or None if there is none to add. A 4-bit layer adds its own."""
        biases = [None if is_4bit(base) else base.bias for base in self._bases]
        if all(bias is None for bias in biases):
            return None
        _, up, sizes = self._adapters
        pairs = zip(biases, sizes, strict=True)
        return torch.cat([up.new_zeros(size) if bias is None else bias for bias, size in pairs])

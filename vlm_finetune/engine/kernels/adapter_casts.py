"""Rounds all of an adapter's fp32 matrices to 16 bits at once, before a pass.

A 7B model has 392 such matrices. Rounding them one by one, with their gradients, would take twice that many operations.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_CAST = "cast_weight"


def matrices_of(layers: Iterable[Any]) -> list[nn.Linear]:
    """Return the modules that have the matrices A and B of these plain LoRA layers."""
    return [kind[layer.active_adapters[0]] for layer in layers for kind in (layer.lora_A, layer.lora_B)]


@contextmanager
def cast_together(matrices: Sequence[nn.Linear], dtype: torch.dtype) -> Iterator[None]:
    """Let `weight_of` return copies in `dtype` inside the block. Their gradients go back to the weights."""
    groups: dict[tuple[int, torch.device], list[nn.Linear]] = defaultdict(list)
    for matrix in matrices:
        groups[matrix.in_features, matrix.weight.device].append(matrix)
    try:
        for group in groups.values():
            joined = torch.cat([matrix.weight for matrix in group]).to(dtype)
            for matrix, part in zip(group, joined.split([matrix.out_features for matrix in group]), strict=True):
                vars(matrix)[_CAST] = part
        yield
    finally:
        for matrix in matrices:
            vars(matrix).pop(_CAST, None)


def weight_of(matrix: nn.Linear) -> Tensor:
    """Return the copy that `cast_together` has made of the weight, or else the weight itself."""
    cast: Tensor | None = vars(matrix).get(_CAST)
    return matrix.weight if cast is None else cast

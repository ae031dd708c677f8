"""Keeps the weights that a run started from, which are the reference model of DPO and GRPO."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from vlm_finetune.models.shards import local_part


class StartingWeights:
    """Represents a copy of this rank's part of the trainable weights.

    Under LoRA that is only the adapter. Without `on_host`, the copy stays on the device, so that a swap never waits.

    Switching the adapter off would not give the starting model. The adapter may have been trained before, or may
    contain a part of the base model, as under PiSSA.
    """

    def __init__(
        self, trainable: Callable[[], dict[str, nn.Parameter]], release: Callable[[], None], on_host: bool = True
    ) -> None:
        self._trainable, self._release, self._on_host = trainable, release, on_host
        self._other = {name: self._copy(local_part(weight)) for name, weight in trainable().items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model its starting weights for the block, and the trained weights again afterwards."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        """Swap the model's weights with the copy."""
        self._release()
        for name, parameter in self._trainable().items():
            live, other = local_part(parameter), self._other[name]
            self._other[name] = self._copy(live)
            live.copy_(other)

    def _copy(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.detach().to("cpu" if self._on_host else weight.device, copy=True)

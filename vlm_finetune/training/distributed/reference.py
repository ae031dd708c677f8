"""The model that a run started from, as the reference of DPO and GRPO."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from vlm_finetune.models.shards import local_part


class StartingWeights:
    """This rank's part of the trainable weights, in the host's memory. Under LoRA that is the adapter alone.

    Switching the adapter off would not do: it may have been trained before, or hold part of the base model.
    """

    def __init__(self, trainable: Callable[[], dict[str, nn.Parameter]], release: Callable[[], None]) -> None:
        self._trainable, self._release = trainable, release
        self._other = {name: local_part(each).detach().to("cpu", copy=True) for name, each in trainable().items()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        self._release()
        for name, parameter in self._trainable().items():
            live, other = local_part(parameter), self._other[name]
            self._other[name] = live.to("cpu", copy=True)
            live.copy_(other)

"""Keeps some of FSDP2's layers gathered where a device has room, so that not every pass gathers them again."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from vlm_finetune.models.devices import free_bytes
from vlm_finetune.utils.ranks import gather

MOST_SHARE = 0.5
"""The most of a device's free memory that gathered layers may take. Generation needs the rest, and is not rehearsed."""


class GatheredLayers:
    """Decides which of a network's sharded layers stay gathered. Call its methods on every rank.

    Make it before the first pass. For a network that FSDP2 has not sharded, it does nothing.

    Args:
        network: The root module.
        itemsize: The bytes of a trained value when it is gathered.
        is_wanted: True keeps all layers that it may, False none, and None as many as there is room for.
    """

    def __init__(self, network: nn.Module, itemsize: int, is_wanted: bool | None) -> None:
        self._layers = [module for module in network.modules() if isinstance(module, FSDPModule)][1:]
        shards = [[weight for weight in layer.parameters() if isinstance(weight, DTensor)] for layer in self._layers]
        self._are_frozen = not any(weight.requires_grad for weights in shards for weight in weights)
        self._bytes = [
            sum(weight.numel() * (itemsize if weight.requires_grad else weight.itemsize) for weight in weights)
            for weights in shards
        ]
        self._is_wanted = is_wanted
        self.total, self.kept = len(self._layers), 0
        """The number of sharded layers, and of those among them that stay gathered. These are the first ones."""

    def keep_for_training(self, room: float) -> None:
        """From now on, keep as many layers gathered as fit into `room` bytes. Trained layers change, and never stay."""
        if self._layers and self._are_frozen:
            self._keep(self._most_that_fit(room))

    @contextmanager
    def while_generating(self, device: torch.device) -> Iterator[None]:
        """Keep more layers gathered inside the block, where each token would otherwise gather the whole model."""
        before = self.kept
        if before < self.total:
            # Half of the room that there would be without the layers that are gathered already.
            ranks_on_device = torch.distributed.get_world_size() if device.type == "cpu" else 1
            room = MOST_SHARE * (free_bytes(device) / ranks_on_device + sum(self._bytes[:before]))
            self._keep(max(self._most_that_fit(room), before))
        try:
            yield
        finally:
            self._keep(before)

    def release(self) -> None:
        """Free all gathered layers."""
        self._keep(0)

    def _most_that_fit(self, room: float) -> int:
        if self._is_wanted is not None:
            return self.total if self._is_wanted else 0
        return min(gather(sum(size <= room for size in accumulate(self._bytes))))

    def _keep(self, count: int) -> None:
        for layer in self._layers[min(count, self.kept) : max(count, self.kept)]:
            frees = count < self.kept
            layer.set_reshard_after_forward(frees, recurse=False)
            layer.set_reshard_after_backward(frees, recurse=False)
            if frees:
                layer.reshard()
        self.kept = count

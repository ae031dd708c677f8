"""Accumulates gradients over passes and ranks, and applies them once a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from lightning import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

LOSS_SCALE_GROWTH_STEPS = 2000


@dataclass
class LossScale:
    """Keeps fp16 gradients from underflowing. It is 1 for every other dtype."""

    value: float = 1.0
    is_dynamic: bool = False
    good_steps: int = 0

    def back_off(self) -> bool:
        """Halve after an overflow. False where a smaller scale cannot be the cure."""
        if not self.is_dynamic or self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def note_good_step(self) -> None:
        self.good_steps += 1
        if self.is_dynamic and self.good_steps % LOSS_SCALE_GROWTH_STEPS == 0:
            self.value *= 2


class Gradients:
    """Replicated gradients live in one buffer, which is summed over the ranks once a step.

    So a rank never waits for a layer that another rank's rows did not reach, or for a rank without rows.
    FSDP2 reduces sharded gradients itself.
    """

    def __init__(self, module: LightningModule, named: dict[str, nn.Parameter]) -> None:
        self._named, parameters = named, list(named.values())
        self._module, self._ranks = module, module.trainer.world_size
        self._sharded = [parameter for parameter in parameters if isinstance(parameter, DTensor)]
        self._replicated = [parameter for parameter in parameters if not isinstance(parameter, DTensor)]
        self._buffers: dict[torch.device, Tensor] = {}
        self._views: dict[nn.Parameter, Tensor] = {}
        for device in dict.fromkeys(parameter.device for parameter in self._replicated):
            members = [parameter for parameter in self._replicated if parameter.device == device]
            sizes = [parameter.numel() for parameter in members]
            self._buffers[device] = torch.zeros(sum(sizes), device=device)
            views = self._buffers[device].split(sizes)
            self._views |= {member: view.view_as(member) for member, view in zip(members, views, strict=True)}

    def begin(self) -> None:
        for buffer in self._buffers.values():
            buffer.zero_()
        for parameter, view in self._views.items():
            parameter.grad = view
        for parameter in self._sharded:
            parameter.grad = None

    def reduce(self) -> Tensor:
        """Average over the ranks. Returns this rank's share of the squared norm."""
        squares = torch.zeros((), device=self._module.device)
        for buffer in self._buffers.values():
            if self._ranks > 1:
                dist.all_reduce(buffer)
                buffer /= self._ranks
        for gradients, copies in ((list(self._views.values()), self._ranks), (self._local_shards(), 1)):
            if gradients:  # the norm of none lies on the CPU, and its copy would wait for the device
                squares += nn.utils.get_total_norm(gradients).to(squares.device).square() / copies
        return squares

    def apply(self, factor: float) -> None:
        """Scale the gradients by `factor` and update the weights."""
        if factor != 1:
            for gradient in [*self._buffers.values(), *self._local_shards()]:
                gradient.mul_(factor)
        optimizer = self._module.optimizers()
        assert not isinstance(optimizer, list)
        optimizer.step()

    @contextmanager
    def trial(self) -> Iterator[dict[str, Tensor]]:
        """For passes that are no step. After the block, it holds this rank's share of their gradients, by name."""
        found: dict[str, Tensor] = {}
        self.begin()
        try:
            yield found
            found |= {name: own for name, each in self._named.items() if (own := self._local(each)) is not None}
        finally:
            self.discard()

    def discard(self) -> None:
        for parameter in [*self._replicated, *self._sharded]:
            parameter.grad = None

    def skip(self) -> None:
        """Count a step that leaves the weights and the optimizer alone."""
        self.discard()
        optimizer = self._module.optimizers()
        assert not isinstance(optimizer, list)
        optimizer.step()

    def _local_shards(self) -> list[Tensor]:
        return [own for parameter in self._sharded if (own := self._local(parameter)) is not None]

    def _local(self, parameter: nn.Parameter) -> Tensor | None:
        return parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad

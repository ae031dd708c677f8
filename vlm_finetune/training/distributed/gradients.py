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
MOST_OVERFLOWS_IN_A_ROW = 10


@dataclass
class LossScale:
    """Contains the factor on the loss that keeps fp16 gradients from underflowing. It is 1 for every other dtype."""

    value: float = 1.0
    is_dynamic: bool = False
    good_steps: int = 0
    overflows_in_a_row: int = 0
    """The number of steps since the last good one whose loss itself was not finite."""

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Return False, and change nothing, if a smaller scale cannot help."""
        if not self.is_dynamic or self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def excuses_overflow(self, total_steps: int) -> bool:
        """Count a step whose loss is not finite, and return whether the run may skip it. The scale does not change."""
        self.overflows_in_a_row += 1
        return self.is_dynamic and self.overflows_in_a_row < min(MOST_OVERFLOWS_IN_A_ROW, total_steps)

    def note_good_step(self) -> None:
        """Count a step without an overflow, and double the scale after many of them."""
        self.good_steps, self.overflows_in_a_row = self.good_steps + 1, 0
        if self.is_dynamic and self.good_steps % LOSS_SCALE_GROWTH_STEPS == 0:
            self.value *= 2


class Gradients:
    """Accumulates the gradients of one step, averages them over the ranks, and applies them.

    The gradients of all weights that are not sharded are views of one buffer, which is all-reduced once a step. So a
    rank never waits for a layer that another rank's rows did not reach, or for a rank without rows. FSDP2 reduces the
    gradients of sharded weights itself.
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
        self._adapter = [weight for name, weight in named.items() if weight in self._views and ".lora_" in name]

    def begin(self) -> None:
        """Set all gradients to zero for a new step."""
        for buffer in self._buffers.values():
            buffer.zero_()
        for parameter, view in self._views.items():
            parameter.grad = view
        for parameter in self._sharded:
            parameter.grad = None

    def backward(self, loss: Tensor) -> None:
        """Run a backward pass, and add its gradients to those of the step.

        Autograd would add them one by one. For an adapter's hundreds of small matrices, one operation does that here.
        """
        for matrix in self._adapter:
            matrix.grad = None
        self._module.manual_backward(loss)
        found = {self._views[matrix]: matrix.grad for matrix in self._adapter if matrix.grad is not None}
        if found:
            torch._foreach_add_(list(found), list(found.values()))  # documented, in spite of its underscore
        for matrix in self._adapter:
            matrix.grad = self._views[matrix]

    def reduce(self) -> Tensor:
        """Average the gradients over the ranks, and return this rank's share of their squared norm, as a scalar."""
        squares = torch.zeros((), device=self._module.device)
        for buffer in self._buffers.values():
            if self._ranks > 1:
                dist.all_reduce(buffer)
                buffer /= self._ranks
        for gradients, copies in ((list(self._views.values()), self._ranks), (self._local_shards(), 1)):
            if gradients:  # the norm of an empty list is on the CPU, and copying it would wait for the device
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
        """Collect the gradients of passes that belong to no step, and do not apply them.

        After the block, the dict that was yielded has this rank's part of each gradient, by the weight's name.
        """
        found: dict[str, Tensor] = {}
        self.begin()
        try:
            yield found
            gradients = {name: self._local(parameter) for name, parameter in self._named.items()}
            found |= {name: gradient for name, gradient in gradients.items() if gradient is not None}
        finally:
            self.discard()

    def discard(self) -> None:
        """Drop all gradients."""
        for parameter in [*self._replicated, *self._sharded]:
            parameter.grad = None

    def skip(self) -> None:
        """Let Lightning count a step that changes neither the weights nor the optimizer's state."""
        self.discard()
        optimizer = self._module.optimizers()
        assert not isinstance(optimizer, list)
        optimizer.step()

    def _local_shards(self) -> list[Tensor]:
        return [gradient for gradient in map(self._local, self._sharded) if gradient is not None]

    def _local(self, parameter: nn.Parameter) -> Tensor | None:
        """Return this rank's part of the parameter's gradient, or None if it has none."""
        return parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad

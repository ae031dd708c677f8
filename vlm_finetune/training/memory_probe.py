"""Tries the run's largest passes before step 1, and fits the run to the memory that they are measured to take.

It decides three things, in this order: how many layers are checkpointed, how many tokens a pass has, and how many of
FSDP2's layers stay gathered. It never tries to run out of memory, because sharded ranks could not recover from that.
So it starts with the least that the run needs, and each step up is one that the last measurement shows to fit.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_finetune.config import Settings
from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.engine.network import Network
from vlm_finetune.models.checkpointing import checkpoint_all_layers, checkpoint_first, trained_stacks
from vlm_finetune.models.devices import USABLE_SHARE, free_bytes
from vlm_finetune.models.gathering import MOST_SHARE
from vlm_finetune.models.shards import local_part
from vlm_finetune.utils.ranks import gather

_FIRST_SHARE = 0.5  # one row does not show the keys and values that attention copies for rows with a shared prefix
_MOST_TRIALS = 4

Stack = list[GradientCheckpointingLayer]


class Usage(NamedTuple):
    """Contains what one pass took. Where there are several devices, each value is that of the fullest one."""

    peak: float
    """The most memory at any time, as a share of `room`."""
    kept: float
    """The memory that the forward pass left for the backward pass, as a share of `room`."""
    room: int
    """The bytes that are available for passes."""

    @classmethod
    def worst(cls, usages: list["Usage"]) -> "Usage":
        peaks, kept, rooms = zip(*usages, strict=True)
        return cls(max(peaks), max(kept), min(rooms))


Gauge = Callable[[Network, Callable[[], None]], Usage]
"""A function that runs a pass, and measures it."""


def cuda_usage(network: Network, run: Callable[[], None]) -> Usage:
    """Run a pass, and measure it on each GPU that has a part of the network."""
    devices = {local_part(parameter).device for parameter in network.parameters()}
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    before, after_forward, room = {}, {}, {}
    for device in (device for device in devices if device.type == "cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before[device] = torch.cuda.memory_allocated(device)
        room[device] = max(free_bytes(device) - sum(_bytes_to_come(parameter, device) for parameter in trainable), 1)

    def note_allocated(*_: object) -> None:
        after_forward.update({device: torch.cuda.memory_allocated(device) for device in before})

    with network.register_forward_hook(note_allocated):
        run()

    def usage(device: torch.device) -> Usage:
        peak, kept = torch.cuda.max_memory_allocated(device) - before[device], after_forward[device] - before[device]
        return Usage(peak / room[device], kept / room[device], room[device])

    return Usage.worst(list(map(usage, before)))


def _bytes_to_come(parameter: Tensor, device: torch.device) -> int:
    """Return the bytes that training will add for a parameter: Adam's two moments, and under FSDP2 a gradient.

    That gradient is the one from a step's first pass, which is still there during the second.
    """
    part = local_part(parameter)
    copies = 3 if isinstance(parameter, DTensor) else 2
    return part.nbytes * copies if part.device == device else 0


GAUGES: dict[str, Gauge] = {"cuda": cuda_usage}


@dataclass(frozen=True)
class MemoryPlan:
    """Contains what the probe has chosen."""

    pass_tokens: int | None = None
    """The token budget of a pass, or None if the settings decide the size of a pass."""
    checkpointed_layers: int = 0
    layers: int = 0
    """The number of layers that could be checkpointed."""


class MemoryProbe:
    """Fits a run to its device. Use it on every rank. All ranks try the same passes, and no weight changes.

    Make it before the start-up comparison. If the run is to choose its checkpointing, that begins with all layers.
    """

    def __init__(self, settings: Settings, network: Network, device: torch.device) -> None:
        self._data, self._network = settings.data, network
        self._gauge = None if settings.data.rehearse is False else GAUGES.get(device.type)
        self._stacks = trained_stacks(network.base)
        self._chooses_layers = bool(self._gauge and self._stacks) and settings.model.gradient_checkpointing is None
        if self._chooses_layers:
            checkpoint_all_layers(network.base)

    def fit(
        self,
        largest_pass: Callable[[int | None], tuple[MicroBatch, int]],
        try_pass: Callable[[MicroBatch], None],
        most_tokens: int,
    ) -> MemoryPlan:
        """Try passes, set the network's checkpointing and gathering, and return what was chosen.

        Args:
            largest_pass: Returns the run's largest micro-batch and its tokens, under a budget or the settings' own.
            try_pass: Runs a forward and a backward pass.
            most_tokens: The budget never grows beyond this.
        """
        gauge, budget, spare_bytes = self._gauge, None, 0.0
        if gauge is None and self._data.rehearse:
            try_pass(largest_pass(None)[0])
        if gauge is not None:
            peaks = []

            def measure(batch: MicroBatch) -> Usage:
                self._network.images.begin_step(())  # or the last trial's features would hide those of this one
                usage = Usage.worst(gather(gauge(self._network, partial(try_pass, batch))))
                peaks.append(usage.peak)
                return usage

            is_fixed = bool(self._data.mbs or self._data.micro_batch_tokens)
            batch, tokens = largest_pass(None if is_fixed else 1)
            with _stacks_that_run(self._stacks) as stacks:  # a tower that this pass does not use stays checkpointed
                usage = measure(batch)
            for stack in stacks if self._chooses_layers else ():
                usage = _checkpoint_fewest(stack, usage, partial(measure, batch))
            if not is_fixed:
                budget, usage = _largest_budget(tokens, usage, largest_pass, measure, most_tokens)
            # Only the first trial of an image runs the frozen tower, and that may have been the highest peak.
            spare_bytes = min(USABLE_SHARE - max(peaks), MOST_SHARE) * usage.room
        layers = [layer for stack in self._stacks for layer in stack]
        checkpointed = sum(bool(layer.gradient_checkpointing) for layer in layers)
        if self._chooses_layers and not checkpointed:
            self._network.base.gradient_checkpointing_disable()
        self._network.gathered.keep_for_training(spare_bytes)
        return MemoryPlan(budget, checkpointed, len(layers))


@contextmanager
def _stacks_that_run(stacks: list[Stack]) -> Iterator[list[Stack]]:
    """Yield a list that, after the block, has those of the stacks which ran inside it."""
    started: set[nn.Module] = set()
    found: list[Stack] = []
    with ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack[0].register_forward_pre_hook(lambda layer, _: started.add(layer)))
        yield found
    found += [stack for stack in stacks if stack[0] in started]


def _checkpoint_fewest(stack: Stack, usage: Usage, measure: Callable[[], Usage]) -> Usage:
    """Switch checkpointing off for as many of the stack's last layers as fit, and return the usage after that.

    `usage` was measured with the whole stack checkpointed. A layer that is switched off raises the peak by at most
    what it keeps. That differs between kinds of layers, such as self-attention and cross-attention. Until a kind has
    been measured, the whole first peak is a bound for it.
    """
    kinds, bound, checkpointed = list(map(_kind_of, stack)), usage.peak, len(stack)
    shares: dict[Hashable, float] = {}
    for _ in range(_MOST_TRIALS + len(set(kinds))):
        costs = accumulate(shares.get(kind, bound) for kind in reversed(kinds[:checkpointed]))
        count = sum(cost <= USABLE_SHARE - usage.peak for cost in costs)
        if not shares and usage.peak < USABLE_SHARE:
            count = max(count, 1)  # the backward pass has already had one layer's activations in memory
        if not count:
            break
        checkpoint_first(stack, checkpointed - count)
        measured = measure()
        if measured.peak > USABLE_SHARE:
            checkpoint_first(stack, checkpointed)
            break
        added = kinds[checkpointed - count : checkpointed]
        # Each new kind gets all that the known kinds do not explain, which is an upper bound.
        unexplained = measured.kept - usage.kept - sum(shares.get(kind, 0) for kind in added)
        shares = {kind: max(unexplained, 0) / added.count(kind) for kind in added} | shares
        checkpointed, usage = checkpointed - count, measured
    return usage


def _kind_of(layer: nn.Module) -> Hashable:
    """Return a value that is equal for layers which are made of the same kinds of parts."""
    return type(layer), *map(type, layer.children())


def _largest_budget(
    tokens: int,
    usage: Usage,
    largest_pass: Callable[[int | None], tuple[MicroBatch, int]],
    measure: Callable[[MicroBatch], Usage],
    most_tokens: int,
) -> tuple[int, Usage]:
    """Return the largest token budget that fits, and the usage of the largest pass that was tried.

    `usage` is that of the longest row alone, which has `tokens` tokens. A pass's fixed memory is counted as if it grew
    with the tokens, so each estimate is cautious.
    """
    budget = max(min(int(tokens * _FIRST_SHARE / usage.peak), most_tokens), 1)
    for trial in range(2, _MOST_TRIALS + 1):
        batch, wanted_tokens = largest_pass(budget)
        if wanted_tokens > tokens:
            usage, tokens = measure(batch), wanted_tokens
        elif trial > 2:
            break
        upper_limit = most_tokens if trial < _MOST_TRIALS else budget
        budget = max(min(int(tokens * USABLE_SHARE / usage.peak), upper_limit), 1)
    return budget, usage

"""Tries the run's largest forward and backward pass before step 1, and finds how large a pass the device can take."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.engine.network import Network
from vlm_finetune.models.devices import USABLE_SHARE
from vlm_finetune.models.shards import local_part
from vlm_finetune.utils.ranks import gather

_FIRST_SHARE = 0.5  # one row does not show the keys and values that attention copies for rows with a shared prefix
_MOST_TRIALS = 4

Gauge = Callable[[Network, Callable[[], None]], float]
"""A function that runs a pass, and returns which share of the available memory the pass took."""


def cuda_share(network: Network, run: Callable[[], None]) -> float:
    """Run a pass, and return the largest share that it took on any GPU of the memory that is available for passes."""
    devices = {local_part(parameter).device for parameter in network.parameters()}
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    allocated, room = {}, {}
    for device in (device for device in devices if device.type == "cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        allocated[device] = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated[device]
        room[device] = max(free - sum(_bytes_to_come(parameter, device) for parameter in trainable), 1)
    run()
    return max((torch.cuda.max_memory_allocated(device) - allocated[device]) / room[device] for device in allocated)


def _bytes_to_come(parameter: Tensor, device: torch.device) -> int:
    """Return the bytes that training will add for a parameter: Adam's two moments, and under FSDP2 a gradient.

    That gradient is the one from a step's first pass, which is still there during the second.
    """
    part = local_part(parameter)
    copies = 3 if isinstance(parameter, DTensor) else 2
    return part.nbytes * copies if part.device == device else 0


GAUGES: dict[str, Gauge] = {"cuda": cuda_share}


def probe_memory(
    settings: DataSettings,
    network: Network,
    device: torch.device,
    *,
    largest_pass: Callable[[int | None], tuple[MicroBatch, int]],
    try_pass: Callable[[MicroBatch], None],
    most_tokens: int,
) -> int | None:
    """Return the token budget of a pass that fits the device, or None if the settings decide the size of a pass.

    Call it on every rank. All ranks try the same passes, and no weight changes. The budget starts at one row a pass and
    grows by what was measured. It never tries to run out of memory, because sharded ranks could not recover from that.
    A pass's fixed memory is counted as if it grew with the tokens, so each estimate is cautious.

    Args:
        largest_pass: Returns the run's largest micro-batch and its tokens, under a given budget or the settings' own.
        try_pass: Runs a forward and a backward pass.
        most_tokens: The budget never grows beyond this.
    """
    gauge = GAUGES.get(device.type)
    is_wanted = gauge is not None if settings.rehearse is None else settings.rehearse
    if not is_wanted:
        return None
    if gauge is None or settings.mbs or settings.micro_batch_tokens:
        try_pass(largest_pass(None)[0])
        return None
    budget, tried_tokens = 1, 0
    for trial in range(1, _MOST_TRIALS + 1):
        batch, tokens = largest_pass(budget)
        if tokens > tried_tokens:
            used_share, tried_tokens = max(gather(gauge(network, partial(try_pass, batch)))), tokens
        elif trial > 2:
            break
        upper_limit = most_tokens if trial < _MOST_TRIALS else budget
        target_share = _FIRST_SHARE if trial == 1 else USABLE_SHARE
        budget = max(min(int(tried_tokens * target_share / used_share), upper_limit), 1)
    return budget

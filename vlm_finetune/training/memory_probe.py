"""Tries the run's largest forward and backward pass before step 1, and sizes passes to the memory that it takes."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.engine.network import Network
from vlm_finetune.models.devices import USABLE_SHARE
from vlm_finetune.models.shards import local_part
from vlm_finetune.utils.ranks import gather

if TYPE_CHECKING:
    from vlm_finetune.datamodule import FinetuneDataModule

_FIRST_SHARE = 0.5  # one row does not show the keys and values that attention copies for rows with a shared prefix
_MOST_TRIALS = 4

Gauge = Callable[[Network, Callable[[], None]], float]
"""Runs a pass, and gives the share of the memory left for passes that it took."""


def cuda_share(network: Network, run: Callable[[], None]) -> float:
    devices = {local_part(parameter).device for parameter in network.parameters()}
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    held, room = {}, {}
    for device in (device for device in devices if device.type == "cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        held[device] = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held[device]
        room[device] = max(free - sum(_bytes_to_come(each, device) for each in trainable), 1)
    run()
    return max((torch.cuda.max_memory_allocated(device) - held[device]) / room[device] for device in held)


def _bytes_to_come(parameter: Tensor, device: torch.device) -> int:
    """Adam's two moments, and under FSDP2 the gradient that a step's second pass finds beside it."""
    part = local_part(parameter)
    return part.nbytes * (2 + isinstance(parameter, DTensor)) if part.device == device else 0


GAUGES: dict[str, Gauge] = {"cuda": cuda_share}


def probe_memory(
    data: "FinetuneDataModule", network: Network, try_pass: Callable[[MicroBatch], None], device: torch.device
) -> int | None:
    """The token budget, where the settings leave it open. On every rank, each with the same pass. No weight changes.

    The budget starts at one row a pass and grows by what was measured, and not by running out of memory, which
    sharded ranks could not recover from. A pass's fixed costs count as its tokens', so each estimate is cautious.
    """
    settings, gauge = data.settings.data, GAUGES.get(device.type)
    if not (gauge if settings.rehearse is None else settings.rehearse):
        return None
    if gauge is None or settings.mbs or settings.micro_batch_tokens:
        try_pass(data.largest_pass()[0])
        return None
    budget, tried = 1, 0
    for trial in range(1, _MOST_TRIALS + 1):
        batch, tokens = data.largest_pass(budget)
        if tokens > tried:
            share, tried = max(gather(gauge(network, partial(try_pass, batch)))), tokens
        elif trial > 2:
            break
        most = data.usual_pass_tokens(device.type) if trial < _MOST_TRIALS else budget
        aim = _FIRST_SHARE if trial == 1 else USABLE_SHARE
        budget = max(min(int(tried * aim / share), most), 1)
    return budget

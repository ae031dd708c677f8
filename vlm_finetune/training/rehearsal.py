"""Tries the run's largest forward and backward pass before step 1, and sizes passes to the memory that it takes."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from vlm_finetune.config.data import DataSettings
from vlm_finetune.training.ranks import gather
from vlm_finetune.training.sharding import local_part

if TYPE_CHECKING:
    from vlm_finetune.training.module import FinetuneModule

USABLE_SHARE = 0.85  # the rest is for fragmentation, and for passes of the same size with more labels
_FIRST_SHARE = 0.5  # one row does not show the keys and values that attention copies for rows with a shared prefix
_MOST_TRIALS = 4

Gauge = Callable[["FinetuneModule", Callable[[], None]], float]
"""Runs a pass, and gives the share of the memory left for passes that it took."""


def cuda_share(module: "FinetuneModule", run: Callable[[], None]) -> float:
    devices = {local_part(parameter).device for parameter in module.network.parameters()}
    held, room = {}, {}
    for device in (device for device in devices if device.type == "cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        held[device] = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held[device]
        room[device] = max(free - sum(_bytes_to_come(each, device) for each in module.trainable().values()), 1)
    run()
    return max((torch.cuda.max_memory_allocated(device) - held[device]) / room[device] for device in held)


def _bytes_to_come(parameter: Tensor, device: torch.device) -> int:
    """Adam's two moments, and under FSDP2 the gradient that a step's second pass finds beside it."""
    part = local_part(parameter)
    return part.nbytes * (2 + isinstance(parameter, DTensor)) if part.device == device else 0


GAUGES: dict[str, Gauge] = {"cuda": cuda_share}


def lowers_budget(settings: DataSettings, device: str) -> bool:
    """Whether a run sizes its passes to the memory that it finds, down to one row each."""
    return device in GAUGES and settings.rehearse is not False and not (settings.mbs or settings.micro_batch_tokens)


def rehearse(module: "FinetuneModule") -> None:
    """On every rank, each with the same pass. No weight changes.

    The budget starts at one row a pass and grows by what was measured, and not by running out of memory, which
    sharded ranks could not recover from. A pass's fixed costs count as its tokens', so each estimate is cautious.
    """
    data, device = module.data, module.trainer.strategy.root_device.type
    settings, gauge = module.settings.data, GAUGES.get(device)
    if not (gauge if settings.rehearse is None else settings.rehearse):
        return
    if gauge is None or not lowers_budget(settings, device):
        module.try_pass(data.largest_pass()[0])
        return
    data.pass_tokens, tried = 1, 0
    for trial in range(1, _MOST_TRIALS + 1):
        batch, tokens = data.largest_pass()
        if tokens > tried:
            share, tried = max(gather(gauge(module, partial(module.try_pass, batch)))), tokens
        elif trial > 2:
            return
        most = data.usual_pass_tokens(device) if trial < _MOST_TRIALS else data.pass_tokens
        aim = _FIRST_SHARE if trial == 1 else USABLE_SHARE
        data.pass_tokens = max(min(int(tried * aim / share), most), 1)

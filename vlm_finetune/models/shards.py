"""Reads and writes weights that FSDP2 or ZeRO-3 may have split over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def reshard(network: nn.Module) -> None:
    """Make an FSDP2 network expose its sharded parameters again. Any other network is left as it is.

    After a forward pass with no backward pass, the root module still has gathered copies in their place.
    """
    if isinstance(network, FSDPModule):
        network.reshard()


def whole_shape(tensor: Tensor) -> torch.Size:
    """Return the shape of the unsharded tensor. Between passes, ZeRO-3 leaves a parameter's own shape empty."""
    return getattr(tensor, "ds_shape", tensor.shape)


def whole_value(tensor: Tensor, device: torch.device) -> Tensor:
    """Gather a tensor from its shards, and return it detached. Call this on every rank."""
    if isinstance(tensor, DTensor):
        return tensor.detach().to(device).full_tensor()  # type: ignore[attr-defined]
    if hasattr(tensor, "ds_tensor"):
        from deepspeed import zero

        with zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    return tensor.detach()


@contextmanager
def accepting_whole_values(model: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Let `model.load_state_dict` take unsharded values for these parameters inside the block.

    Each rank keeps its own shard of each value. Enter the block on every rank, and load the same values.
    """
    if any(hasattr(parameter, "ds_tensor") for parameter in parameters):
        from deepspeed import zero

        with zero.GatheredParameters(parameters, modifier_rank=0):
            yield
    else:
        with model.register_load_state_dict_pre_hook(_shard_like_parameters):
            yield


def _shard_like_parameters(model: nn.Module, state_dict: dict[str, Tensor], *_: Any) -> None:
    """Replace each value in `state_dict` whose parameter FSDP2 has sharded with this rank's shard of it."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state_dict and isinstance(parameter, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            state_dict[name] = distribute_tensor(state_dict[name], mesh, placements, src_data_rank=None)

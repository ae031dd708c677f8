"""One rank's part of a weight."""

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor that FSDP2 or ZeRO-3 may have sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def reshard(network: nn.Module) -> None:
    """After a pass with no backward, the root still shows gathered copies in place of its parameters."""
    if isinstance(network, FSDPModule):
        network.reshard()


def whole_shape(tensor: Tensor) -> torch.Size:
    """Between passes, a parameter that ZeRO-3 has partitioned is empty."""
    return getattr(tensor, "ds_shape", tensor.shape)


def whole_value(tensor: Tensor, device: torch.device) -> Tensor:
    """Call it on every rank."""
    if isinstance(tensor, DTensor):
        return tensor.detach().to(device).full_tensor()  # type: ignore[attr-defined]
    if hasattr(tensor, "ds_tensor"):
        from deepspeed import zero

        with zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    return tensor.detach()

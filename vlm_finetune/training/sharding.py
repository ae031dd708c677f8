"""FSDP2: which weights are sharded, and how a model gets there without filling the host's memory."""

import gc
from collections.abc import Callable

import torch
from lightning import Trainer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from vlm_finetune.fast.network import Network
from vlm_finetune.models.anatomy import language_layers, vision_parameters


def load_sharded(load: Callable[[], Network], trainer: Trainer, mesh: DeviceMesh) -> Network:
    """A node's ranks take turns, so its memory holds one whole model at most, and no device ever does."""
    network = None
    for turn in range(trainer.num_devices):
        if turn == trainer.local_rank:
            network = load()
            shard(network, mesh)
            gc.collect()
        trainer.strategy.barrier()
    assert network is not None
    return network


def shard(network: Network, mesh: DeviceMesh) -> None:
    """Shard the language model. The adapter, and all that only rows with images reach, stay whole on each rank.

    A rank whose rows need no tower then skips no collective, and the adapter is synced once a step.
    """
    base = network.base
    replicated = {parameter for parameter in network.parameters() if parameter.requires_grad}
    replicated |= set(vision_parameters(base).values())
    for layer in network.encoder.spec.family.image_only_layers(base):
        replicated |= set(layer.parameters())
    for layer in language_layers(base):
        if not set(layer.parameters()) <= replicated:
            fully_shard(layer, mesh=mesh, ignored_params=replicated, reshard_after_forward=True)
    fully_shard(network, mesh=mesh, ignored_params=replicated)
    for method in Network.ENTRY_POINTS:
        register_fsdp_forward_method(network, method)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def parameter_bytes(module: nn.Module) -> int:
    """What this rank holds."""
    return sum(local_part(parameter.data).nbytes for parameter in module.parameters())

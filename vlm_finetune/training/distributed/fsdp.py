"""Loads a network and shards it with FSDP2, so that no process ever has the whole model."""

from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import NetworkBuilder
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.footprint import image_only_parameters, replicated_parameters
from vlm_finetune.models.shards import local_part, reshard
from vlm_finetune.models.unread import UnreadWeights
from vlm_finetune.utils.ranks import in_turns


def load_sharded(trainer: Trainer, mesh: DeviceMesh, builder: NetworkBuilder) -> Network:
    """Build and shard the network. All ranks do so at once, and each reads only its own shards from the files.

    If building needs the values of all weights, as PiSSA does, the ranks of a node take turns instead.
    """
    if builder.needs_all_weights:
        return in_turns(trainer, lambda: shard(builder.whole(), UnreadWeights(), mesh, builder.device))
    return shard(*builder.unread(), mesh, builder.device)


def shard(network: Network, unread: UnreadWeights, mesh: DeviceMesh, device: torch.device) -> Network:
    """Read and shard the language model, one layer after another, and return the network.

    What is neither in a layer nor in `replicated_parameters` is sharded with the root module, which every pass
    gathers. That is the embeddings and the head, and under `--full` the vision side too.
    """
    base, family, is_full = network.base, network.encoder.spec.family, network.model is network.base
    image_only, replicated = image_only_parameters(base, family), replicated_parameters(base, family, is_full)
    policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    if is_full:
        policy = MixedPrecisionPolicy(network.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        _reach_in_every_pass(network, image_only - replicated)
    layers = [layer for layer in language_layers(base) if not set(layer.parameters()) <= replicated | image_only]
    for module in (*layers, network):
        unread.read((parameter for parameter in module.parameters() if parameter in replicated), device)
        unread.read_shards(module.parameters(), device, mesh.get_local_rank(), mesh.size())
        options: dict[str, Any] = {} if module is network else {"reshard_after_forward": True}
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=replicated, **options)
    for method in Network.ENTRY_POINTS:
        register_fsdp_forward_method(network, method)
    return network


class ZeroGradient(torch.autograd.Function):
    """Returns a zero that depends on all given tensors, so that each gets a gradient for the ranks to reduce."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(upstream.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.layouts)


def _reach_in_every_pass(network: Network, parameters: set[nn.Parameter]) -> None:
    """Give these parameters a gradient in every pass, which is zero if the pass does not use them.

    FSDP2 reduces only the gradients that exist. If the ranks had different ones, it would add up the wrong tensors.
    """
    attributes = [
        (module, name)
        for module in network.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in parameters
    ]

    def add_zero(_network: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        # FSDP2 swaps the parameters, so they are looked up again in each pass.
        zero: Tensor = ZeroGradient.apply(*(getattr(module, name) for module, name in attributes))
        return output + zero

    if attributes:
        network.register_forward_hook(add_zero)


def parameter_bytes(module: nn.Module) -> int:
    """Return how many bytes of the module's parameters are stored on this rank."""
    for child in module.children():
        reshard(child)
    return sum(local_part(parameter).nbytes for parameter in module.parameters())

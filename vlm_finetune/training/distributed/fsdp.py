"""Shards a network with FSDP2, and loads it without filling the host's memory."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from vlm_finetune.engine.network import Network
from vlm_finetune.models.anatomy import language_layers, vision_parameters
from vlm_finetune.models.shards import local_part, reshard
from vlm_finetune.utils.ranks import in_turns


def load_sharded(trainer: Trainer, mesh: DeviceMesh, build: Callable[[], Network]) -> Network:
    """Build and shard the network on each rank in turn. The whole model is never on one device."""

    def build_and_shard() -> Network:
        network = build()
        shard(network, mesh)
        return network

    return in_turns(trainer, build_and_shard)


def shard(network: Network, mesh: DeviceMesh) -> None:
    """Shard the language model, layer by layer. No rank skips a collective because its rows have no image.

    An adapter stays whole on each rank, and its gradients are averaged once a step. Frozen weights that only images
    reach also stay whole. If `--full` trains such weights, they are sharded with the root module, which every pass
    gathers and reduces.
    """
    base, image_only = network.base, image_only_parameters(network)
    policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    if network.model is base:
        replicated = {p for p in network.parameters() if not p.requires_grad or p.ndim == 0}
        policy = MixedPrecisionPolicy(network.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        _reach_in_every_pass(network, image_only - replicated)
    else:
        replicated = image_only | {p for p in network.parameters() if p.requires_grad or p.ndim == 0}
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": replicated}
    for layer in language_layers(base):
        if not set(layer.parameters()) <= replicated | image_only:
            fully_shard(layer, reshard_after_forward=True, **options)
    fully_shard(network, **options)
    for method in Network.ENTRY_POINTS:
        register_fsdp_forward_method(network, method)


def image_only_parameters(network: Network) -> set[nn.Parameter]:
    """Return the parameters that a pass uses only if it has an image, such as those of the vision tower."""
    layers = network.encoder.spec.family.image_only_layers(network.base)
    return {*vision_parameters(network.base).values(), *(p for layer in layers for p in layer.parameters())}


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

"""FSDP2: which weights are sharded, and how a model gets there without filling the host's memory."""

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


def load_sharded(trainer: Trainer, mesh: DeviceMesh, load: Callable[[], Network]) -> Network:
    """No device ever holds the whole model."""

    def load_and_shard() -> Network:
        shard(network := load(), mesh)
        return network

    return in_turns(trainer, load_and_shard)


def shard(network: Network, mesh: DeviceMesh) -> None:
    """Shard the language model, layer by layer. No rank skips a collective because its rows have no image.

    An adapter stays whole on each rank and is synced once a step, as does all that is frozen and that only images
    reach. What `--full` trains there is sharded with the root, which every pass gathers and reduces.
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
    layers = network.encoder.spec.family.image_only_layers(network.base)
    return {*vision_parameters(network.base).values(), *(p for layer in layers for p in layer.parameters())}


class ZeroGradient(torch.autograd.Function):
    """A zero that depends on every tensor, so that each has a gradient for the ranks to reduce."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(upstream.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.layouts)


def _reach_in_every_pass(network: Network, parameters: set[nn.Parameter]) -> None:
    """FSDP2 reduces only the gradients that exist, and ranks that differ in those would mix them up."""
    places = [
        (module, name)
        for module in network.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in parameters
    ]
    if places:  # looked up in each pass, since FSDP2 swaps the parameters
        network.register_forward_hook(lambda _, __, out: out + ZeroGradient.apply(*(getattr(*p) for p in places)))


def parameter_bytes(module: nn.Module) -> int:
    """What this rank holds."""
    for each in module.children():
        reshard(each)
    return sum(local_part(parameter).nbytes for parameter in module.parameters())

"""Makes the vision tower cheap during the start-up comparison, of which it would be most of the cost."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_finetune.engine.fast_path import SHORTCUTS_IN_THE_TOWER
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.overrides import Forwards, overridden
from vlm_finetune.engine.vision.encoder import tensor_digest
from vlm_finetune.models.anatomy import tower_layers, vision_tower

_DAMPING = 8  # SmolVLM's first layer gives features of three times the real size, and as much more rounding after them


def can_be_short(network: Network, in_batches: bool) -> bool:
    """Not where any layer might mix a batch's images."""

    def build(layer: nn.Module) -> Any:
        return type(layer), [parameter.shape for parameter in layer.parameters()]

    layers = tower_layers(network.base) if network.encoder.spec.reads_images else []
    return not in_batches and len(layers) > 1 and all(build(layer) == build(layers[0]) for layer in layers)


@contextmanager
def cheap_tower(network: Network, is_short: bool) -> Iterator[None]:
    """Both sides of the comparison get the same tower, so it need not be the whole one."""
    tower = vision_tower(network.base) if network.encoder.spec.reads_images else None
    with ExitStack() as stack:
        if tower is not None:
            if not any(parameter.requires_grad for parameter in tower.parameters()):
                stack.enter_context(overridden(_remembering(network, tower)))
            if is_short:
                stack.enter_context(_first_layer_alone(tower_layers(network.base)))
            if is_short and network.dtype != torch.float32:
                stack.enter_context(tower.register_forward_hook(_damp))
        yield


def _damp(_: nn.Module, __: Any, output: Any) -> None:
    if isinstance(getattr(output, "last_hidden_state", None), Tensor):
        output.last_hidden_state = output.last_hidden_state / _DAMPING


def _remembering(network: Network, tower: nn.Module) -> Forwards:
    """In eval mode, equal inputs give a frozen tower equal outputs."""
    forward, outputs = tower.forward, dict[str, Any]()

    def describe(value: Any) -> Any:
        return (value.shape, value.dtype, tensor_digest(value)) if isinstance(value, Tensor) else value

    def remembered(*args: Any, **kwargs: Any) -> Any:
        named = {name: describe(kwargs[name]) for name in sorted(kwargs)}
        key = repr([*map(network.path.takes, SHORTCUTS_IN_THE_TOWER), *map(describe, args), named])
        if key not in outputs:
            outputs[key] = forward(*args, **kwargs)
        return copy.deepcopy(outputs[key])  # callers write into it

    return {tower: remembered}


@contextmanager
def _first_layer_alone(layers: list[nn.Module]) -> Iterator[None]:
    """Each later layer only shifts its input, so features from the wrong layer still differ."""
    keeps_shape = False

    def watch(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        nonlocal keeps_shape
        keeps_shape = isinstance(output, Tensor) and bool(args) and output.shape == args[0].shape

    def shifted(forward: Any, *args: Any, **kwargs: Any) -> Any:
        return args[0].roll(1, -1) if keeps_shape else forward(*args, **kwargs)

    later = {each: partial(shifted, each.forward) for each in layers[1:]}
    with layers[0].register_forward_hook(watch), overridden(later):
        yield

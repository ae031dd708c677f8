"""Gives some modules of one model another forward pass, for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def overridden(forwards: Forwards, method: str = "forward") -> Iterator[None]:
    """Hooks still run around the new pass. Afterwards each module has what it had, even a method of its own."""
    earlier = {module: vars(module).get(method) for module in forwards}
    for module, forward in forwards.items():
        vars(module)[method] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own is None:
                del vars(module)[method]
            else:
                vars(module)[method] = own


def given_features(model: Any, output: Any) -> AbstractContextManager[None]:
    """The model finds `output` where it would run its tower.

    Its arguments for ready features have changed names, and a wrong name is ignored without a word.
    """
    if output is None:
        return nullcontext()
    real = model.base_model.get_image_features  # `generate` reads its signature
    return overridden({model.base_model: wraps(real)(lambda *_, **__: output)}, "get_image_features")


def is_stock(module: nn.Module) -> bool:
    """False where Liger or a device map has given the module a forward pass of its own."""
    return "forward" not in vars(module)

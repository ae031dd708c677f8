"""Replaces methods of one model's modules for a while. No class is patched, so other models are not affected."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]
"""For each module, the function that replaces its `forward`."""


@contextmanager
def overridden(forwards: Forwards, method: str = "forward") -> Iterator[None]:
    """Replace each module's method with the given function inside the block. The module's hooks still run.

    Afterwards each module has its earlier method again, even one that was set on the instance.
    """
    earlier = {module: vars(module).get(method) for module in forwards}
    for module, forward in forwards.items():
        vars(module)[method] = forward
    try:
        yield
    finally:
        for module, earlier_method in earlier.items():
            if earlier_method is None:
                del vars(module)[method]
            else:
                vars(module)[method] = earlier_method


def given_features(model: Any, output: Any) -> AbstractContextManager[None]:
    """Return a context in which the model gets `output` where it would run its vision tower. None changes nothing.

    This replaces `get_image_features`. Passing the features as an argument would be unsafe: that argument's name
    differs between versions of transformers, and a wrong name is silently ignored.
    """
    if output is None:
        return nullcontext()
    real = model.base_model.get_image_features  # `generate` reads its signature
    return overridden({model.base_model: wraps(real)(lambda *_, **__: output)}, "get_image_features")


def is_stock(module: nn.Module) -> bool:
    """Return whether the module still uses its class's `forward`. Liger and device maps replace it."""
    return "forward" not in vars(module)

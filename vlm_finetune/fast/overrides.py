"""Gives some modules of one model another forward pass, for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def overridden(forwards: Forwards) -> Iterator[None]:
    """Hooks still run around the new pass. Afterwards each module has what it had, even a forward of its own."""
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own


def is_stock(module: nn.Module) -> bool:
    """False where Liger or a device map has given the module a forward pass of its own."""
    return "forward" not in vars(module)

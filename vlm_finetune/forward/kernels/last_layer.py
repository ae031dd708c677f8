"""The last layer's output matters only where there is a label. Its keys and values matter everywhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from vlm_finetune.forward.overrides import Forwards

_TOKEN_BY_TOKEN = ("mlp", "self_attn.q_proj", "self_attn.o_proj")


class LastLayer:
    """A pass's backward must come before the next pass, since a checkpointed layer then needs its nodes again."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def forwards(self, inner: Forwards) -> Forwards:
        """They go around those in `inner`."""
        parts = [module for name, module in self._layer.named_modules() if name in _TOKEN_BY_TOKEN]
        narrowed = {part: partial(self._where_labelled, inner.get(part, part.forward)) for part in parts}
        return {self._layer: partial(self._noting_labels, self._layer.forward), **narrowed}

    def _noting_labels(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._nodes: Tensor = kwargs["tree_layout"].labelled
        return forward(*args, **kwargs)

    def _where_labelled(self, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """Zero at all other nodes."""
        output = forward(states.index_select(1, self._nodes.to(states.device)))
        everywhere = output.new_zeros((*states.shape[:2], output.shape[2]))
        return everywhere.index_copy_(1, self._nodes.to(output.device), output)

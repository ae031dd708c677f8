"""Liger's Triton kernels, in the language model's norms and gated MLPs and in the loss.

Liger's own patches rewrite transformers for the whole process, by model type. Here a module gets a kernel only once
the two have agreed on a probe, so any family can, and the tower's features stay the same.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from types import MethodType
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.engine.head import CHUNK_LOGITS, log_probs_of
from vlm_finetune.models.anatomy import language_modules
from vlm_finetune.models.families.base import Family
from vlm_finetune.utils.errors import first_line
from vlm_finetune.utils.terminal import warn

Forward = Callable[[Any, Tensor], Tensor]

_PROBE_WIDTH = 16
_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class Liger:
    def __init__(self, model: PreTrainedModel, family: Family, device: torch.device) -> None:
        """Installs the kernels, before the weights are sharded. `device` is where they will run."""
        self.kernels: set[str] = set()
        self._failures: dict[str, str] = {}
        language = language_modules(model)
        for module in [module for module in model.modules() if module in language]:
            for name, forward, stand_in in _candidates(module):
                stand_in.to(device, torch.float32)
                # Small enough for a norm's epsilon to matter, and large enough for an activation's bend to.
                scales = torch.tensor([1e-3, 1.0, 4.0], device=device)[:, None]
                width = len(stand_in.weight) if name == "RMSNorm" else _PROBE_WIDTH
                probe = torch.randn(1, 3, width, device=device) * scales
                if self._agrees(name, partial(forward, stand_in, probe), type(module).forward(stand_in, probe)):
                    module.forward = MethodType(forward, module)
                    break
        self._soft_cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        if type(model.get_output_embeddings()) is nn.Linear:
            head, targets = nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH, device=device), torch.arange(4, device=device)
            states = 30 * torch.randn(4, _PROBE_WIDTH, device=device)
            expected = log_probs_of(family.finish_logits(model.config, head(states)), targets)
            self._agrees("cross-entropy", partial(self.log_probs, states, head, targets, torch.float32), expected)
        for name, failure in self._failures.items():
            rank_zero_only(warn)(f"Liger's {name} kernel is left out: it fails here ({failure}).")

    def log_probs(self, states: Tensor, head: nn.Linear, targets: Tensor, dtype: torch.dtype) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return -liger_fused_linear_cross_entropy(
            states.to(head.weight.device, dtype),
            head.weight.to(dtype),
            targets.to(head.weight.device),
            None if head.bias is None else head.bias.to(dtype),
            reduction="none",
            softcap=self._soft_cap,
            accum_dtype=torch.float32,
            chunk_mem_const=ceil(CHUNK_LOGITS / states.numel()),  # or few labels would be cut into very many chunks
        )

    def _agrees(self, name: str, kernel: Callable[[], Tensor], expected: Tensor) -> bool:
        if name in self._failures:
            return False
        try:
            found = kernel()
        except Exception as failure:  # Triton has no common class for what goes wrong in compiling and launching
            self._failures[name] = f"{type(failure).__name__}: {first_line(failure)}"
            return False
        if agrees := torch.allclose(found, expected, rtol=1e-4, atol=1e-5):
            self.kernels.add(name)
        return agrees


def _candidates(module: Any) -> Iterator[tuple[str, Forward, Any]]:
    """The kernels that might compute this module, each with a small copy of the module to try it on."""
    if len(inspect.signature(type(module).forward).parameters) != 2:
        return
    own, children = dict(module.named_parameters(recurse=False)), dict(module.named_children())
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if own.keys() == {"weight"} and own["weight"].ndim == 1 and not children and epsilon is not None:
        norm = copy.deepcopy(module)
        nn.init.normal_(norm.weight)
        yield "RMSNorm", partial(_rms_norm, epsilon, 0.0, "llama"), norm
        yield "RMSNorm", partial(_rms_norm, epsilon, 1.0, "gemma"), norm
    elif children.keys() == _GATED_MLP and not own:
        small = {id(children[name]): nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH) for name in _GATED_MLP - {"act_fn"}}
        mlp = copy.deepcopy(module, small)
        silu = torch.equal(module.act_fn(torch.ones(1)), nn.functional.silu(torch.ones(1)))
        yield ("SwiGLU", _swiglu, mlp) if silu else ("GeGLU", _geglu, mlp)


def _rms_norm(epsilon: float, offset: float, casting: str, norm: Any, states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(states.to(norm.weight.device), norm.weight, epsilon, offset, casting, in_place=False)


def _swiglu(mlp: Any, states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_swiglu

    return mlp.down_proj(liger_swiglu(mlp.gate_proj(states), mlp.up_proj(states)))


def _geglu(mlp: Any, states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_geglu

    return mlp.down_proj(liger_geglu(mlp.gate_proj(states), mlp.up_proj(states)))

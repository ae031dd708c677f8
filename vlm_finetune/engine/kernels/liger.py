"""Installs Liger's Triton kernels in the language model's norms and gated MLPs, and computes the loss with one.

Liger's own patches rewrite transformers for the whole process, by model type. Here a module gets a kernel only after
both have given the same output on a small random input. So this works for any family, and the vision tower's features
stay the same.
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
    """Replaces a model's modules with the Liger kernels that match them. `kernels` names those that are in use."""

    def __init__(self, model: PreTrainedModel, family: Family, device: torch.device) -> None:
        """Install the kernels. Call this before the weights are sharded. `device` is where the kernels will run."""
        self.kernels: set[str] = set()
        self._failures: dict[str, str] = {}
        self._soft_cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        language = language_modules(model)
        for module in model.modules():
            if module in language:
                self._install(module, device)
        if type(model.get_output_embeddings()) is nn.Linear:
            self._try_cross_entropy(model, family, device)
        for name, failure in self._failures.items():
            rank_zero_only(warn)(f"Liger's {name} kernel is left out: it fails here ({failure}).")

    def log_probs(self, states: Tensor, head: nn.Linear, targets: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the targets' log-probabilities, from hidden states of shape (labels, hidden size)."""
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

    def _install(self, module: nn.Module, device: torch.device) -> None:
        """Give the module the first kernel that computes the same as its own forward pass, if there is one."""
        for name, forward, stand_in in _candidates(module):
            stand_in.to(device, torch.float32)
            # Small enough for a norm's epsilon to matter, and large enough for an activation's bend to.
            scales = torch.tensor([1e-3, 1.0, 4.0], device=device)[:, None]
            width = len(stand_in.weight) if name == "RMSNorm" else _PROBE_WIDTH
            probe = torch.randn(1, 3, width, device=device) * scales
            if self._agrees(name, partial(forward, stand_in, probe), type(module).forward(stand_in, probe)):
                module.forward = MethodType(forward, module)
                return

    def _try_cross_entropy(self, model: PreTrainedModel, family: Family, device: torch.device) -> None:
        """Add "cross-entropy" to `kernels` if Liger's fused loss equals the model's own on a small random head."""
        head = nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH, device=device)
        targets = torch.arange(4, device=device)
        states = 30 * torch.randn(4, _PROBE_WIDTH, device=device)
        expected = log_probs_of(family.finish_logits(model.config, head(states)), targets)
        self._agrees("cross-entropy", partial(self.log_probs, states, head, targets, torch.float32), expected)

    def _agrees(self, name: str, kernel: Callable[[], Tensor], expected: Tensor) -> bool:
        """Run a kernel, and return whether it gives `expected`. Record its name in `kernels`, or its exception."""
        if name in self._failures:
            return False
        try:
            found = kernel()
        except Exception as failure:  # Triton has no common class for what goes wrong in compiling and launching
            self._failures[name] = f"{type(failure).__name__}: {first_line(failure)}"
            return False
        agrees = torch.allclose(found, expected, rtol=1e-4, atol=1e-5)
        if agrees:
            self.kernels.add(name)
        return agrees


def _candidates(module: Any) -> Iterator[tuple[str, Forward, Any]]:
    """Yield each kernel that might compute this module: its name, its function, and a small module to try it on."""
    if len(inspect.signature(type(module).forward).parameters) != 2:
        return
    parameters, children = dict(module.named_parameters(recurse=False)), dict(module.named_children())
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if parameters.keys() == {"weight"} and parameters["weight"].ndim == 1 and not children and epsilon is not None:
        norm = copy.deepcopy(module)
        nn.init.normal_(norm.weight)
        yield "RMSNorm", partial(_rms_norm, epsilon, 0.0, "llama"), norm
        yield "RMSNorm", partial(_rms_norm, epsilon, 1.0, "gemma"), norm
    elif children.keys() == _GATED_MLP and not parameters:
        small = {id(children[name]): nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH) for name in _GATED_MLP - {"act_fn"}}
        mlp = copy.deepcopy(module, small)
        is_silu = torch.equal(module.act_fn(torch.ones(1)), nn.functional.silu(torch.ones(1)))
        yield ("SwiGLU", _swiglu, mlp) if is_silu else ("GeGLU", _geglu, mlp)


def _rms_norm(epsilon: float, offset: float, casting: str, norm: Any, states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(states.to(norm.weight.device), norm.weight, epsilon, offset, casting, in_place=False)


def _swiglu(mlp: Any, states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_swiglu

    return mlp.down_proj(liger_swiglu(mlp.gate_proj(states), mlp.up_proj(states)))


def _geglu(mlp: Any, states: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_geglu

    return mlp.down_proj(liger_geglu(mlp.gate_proj(states), mlp.up_proj(states)))

"""Runs the modules that some layers have in place of attention, here called "mixers", on the prefix tree.

Two are supported: Qwen's gated delta rule (Yang et al. 2024, arXiv:2412.06464) and LFM2's short convolution. Each
function calls every module inside the mixer exactly once, whatever the tree, since ZeRO-3 needs the same calls on all
ranks.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from vlm_finetune.engine.overrides import Forwards
from vlm_finetune.engine.tree.decoding import Step
from vlm_finetune.engine.tree.indexed_attention import indexed_attention
from vlm_finetune.engine.tree.recurrence import StepScan, TreeScan
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.families.masks import INDEXED, mixer_type

Scan = TreeScan | StepScan

_LOST_GRADIENT = 0.1  # a relative error: bf16 rounds by a tenth of it, and a lost gradient gives 1


def _gated_delta_rule(mixer: Any, states: Tensor, scan: Scan) -> Tensor:
    """Compute Qwen's linear-attention module on the tree. `states` and the result are (1, nodes, hidden size)."""
    if hasattr(mixer, "in_proj_qkvz"):  # Qwen3-Next interleaves the projections, head by head
        projected = mixer.in_proj_qkvz(states), mixer.in_proj_ba(states)
        *heads, gate, strength, decay = mixer.fix_query_key_value_ordering(*projected)
        mixed = torch.cat([head.flatten(2) for head in heads], -1)
    else:
        projections = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
        mixed, gate, strength, decay = (projection(states) for projection in projections)
    mixed = ACT2FN[mixer.activation](scan.convolve(mixer.conv1d, mixed[0]))
    log_decay = -mixer.A_log.float().exp() * nn.functional.softplus(decay[0].float() + mixer.dt_bias)
    output = scan.recur(partial(_delta_kernel, mixer), [mixed, log_decay, strength[0].sigmoid()])
    output = mixer.norm(output.flatten(0, 1), gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(output.reshape(*states.shape[:2], -1))


def _delta_kernel(mixer: Any, mixed: Tensor, log_decay: Tensor, beta: Tensor, **state: Any) -> Any:
    """Run the model's own delta-rule kernel on a batch of plain sequences, and return its output and final state.

    `mixed` has the queries, keys and values side by side: (sequences, tokens, width). `log_decay` and `beta` are
    (sequences, tokens, value heads).
    """
    query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    query, key = (states.unflatten(-1, (-1, mixer.head_k_dim)) for states in (query, key))
    repeats = mixer.num_v_heads // mixer.num_k_heads
    if repeats > 1:
        query, key = (states.repeat_interleave(repeats, 2) for states in (query, key))
    value = value.unflatten(-1, (-1, mixer.head_v_dim))
    # Despite their names, these are flash-linear-attention's kernels whenever the stock pass uses those.
    kernels = import_module(type(mixer).__module__)
    is_one_step = mixed.shape[1] == 1 and not torch.is_grad_enabled()
    rule = kernels.torch_recurrent_gated_delta_rule if is_one_step else kernels.torch_chunk_gated_delta_rule
    return rule(query, key, value, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True, **state)


def _short_convolution(mixer: Any, states: Tensor, scan: Scan) -> Tensor:
    """Compute LFM2's gated convolution on the tree. `states` and the result are (1, nodes, hidden size)."""
    gate_in, gate_out, values = mixer.in_proj(states).chunk(3, -1)
    return mixer.out_proj(gate_out * scan.convolve(mixer.conv, (gate_in * values)[0]))


_MIXERS = {"linear_attention": ("linear_attn", _gated_delta_rule), "conv": ("conv", _short_convolution)}
"""For each type of layer, the attribute that has its mixer, and the mixer's forward pass on the tree."""


class TreeMixers:
    """Makes a model's mixers follow the prefix tree. All layers of one pass share one scan."""

    def __init__(self) -> None:
        self._scan: Scan | None = None

    def forwards(self, model: PreTrainedModel) -> Forwards:
        """Return new forward functions for the model's mixers and their layers. Most models have none."""
        text = model.config.get_text_config()
        forwards: dict[nn.Module, Any] = {}
        if text.model_type in INDEXED:
            attentions: list[Any] = [layer.self_attn for layer in language_layers(model) if hasattr(layer, "self_attn")]
            forwards = {attention: partial(indexed_attention, attention) for attention in attentions}
        kind = mixer_type(text)
        if not kind:
            return forwards
        name, forward = _MIXERS[kind]
        for layer in language_layers(model):
            if hasattr(layer, name):
                mixer = getattr(layer, name)
                forwards[layer] = partial(self._noting_layout, layer.forward)
                forwards[mixer] = partial(self._mix, forward, mixer)
        return forwards

    def _noting_layout(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record the `tree_layout` argument and run the layer. Not every layer passes that argument on to its mixer."""
        self._layout = kwargs["tree_layout"]
        return forward(*args, **kwargs)

    def _mix(self, forward: Callable[..., Tensor], mixer: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
        """Run one mixer on the tree. The first mixer of a pass makes the plan, and the others reuse it."""
        layout, is_step = self._layout, isinstance(self._layout, Step)
        if self._scan is None or self._scan.layout is not layout:
            self._scan = StepScan(layout) if is_step else TreeScan(layout, hidden_states.device)
        if not is_step:
            layout.uses += 1
        return forward(mixer, hidden_states, self._scan)


def check_state_gradient(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `NotImplementedError` if the linear-attention kernel sends no gradient back through its initial state.

    A shared prefix gets its gradient that way. Stock training never needs it, so a kernel may lack it, and in 16 bits
    the start-up comparison could miss that.
    """
    if mixer_type(model.config.get_text_config()) != "linear_attention":
        return
    mixer: Any = next(layer.linear_attn for layer in language_layers(model) if hasattr(layer, "linear_attn"))
    mixed = torch.randn(2, 1, 80, mixer.conv_dim, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    first, second = mixed[0].requires_grad_(), mixed[1]

    def kernel(mixed: Tensor, **state: Any) -> Any:
        slow = torch.full((*mixed.shape[:2], mixer.num_v_heads), 0.02, device=device)
        return _delta_kernel(mixer, mixed, -slow, slow.to(dtype), **state)

    whole = kernel(torch.cat([first, second], 1))[0][:, first.shape[1] :]
    handed_on = kernel(second, initial_state=kernel(first, output_final_state=True)[1])[0]
    # The zero term gives `first` a gradient of zero, and not an error, if the kernel has cut it off.
    expected, found = (
        torch.autograd.grad(output.sum() + 0 * first.sum(), first)[0].float() for output in (whole, handed_on)
    )
    if not (found - expected).norm() < _LOST_GRADIENT * expected.norm():  # this fails for zero and NaN too
        raise NotImplementedError("its linear-attention kernel loses the gradient of a state that it hands on")

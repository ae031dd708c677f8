"""Implements `fused_layers`, which computes a Llama-like layer's norms, attention and MLP in fewer operations.

Each operation that is saved would have been one more pass over the activations in memory. The backward pass recomputes
the norms' outputs and the gated activation, which would otherwise be over a third of what a layer keeps for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_finetune.engine.kernels.elementwise import Rotation, rms_norm
from vlm_finetune.engine.kernels.fused_lora import project, recomputable, shared_adapter
from vlm_finetune.engine.overrides import Forwards, is_stock
from vlm_finetune.engine.tree.attention import tree_attention

# The layers are recognised by name, since a short comparison would miss a layer that differs only in training, or
# only far into a long row.
_SOURCES = {
    f"transformers.models.{name}.modeling_{name}"
    for name in ("llama", "mistral", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_vl")
}
_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}

_Projections = Callable[[Tensor], list[Tensor]]


def fused_layer_forwards(layers: Sequence[Any]) -> Forwards:
    """Return new forward functions for the norms, MLPs and attention modules of the Llama-like layers in `layers`."""
    forwards: dict[nn.Module, Any] = {}
    for layer in filter(_is_llama_like, layers):
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            if not norm.weight.requires_grad:
                forwards[norm] = partial(rms_norm, norm)
        mlp, attention = layer.mlp, layer.self_attn
        for module, forward, projections in (
            (mlp, _mlp, [mlp.gate_proj, mlp.up_proj]),
            (attention, _attention, [attention.q_proj, attention.k_proj, attention.v_proj]),
        ):
            adapter = shared_adapter(projections)
            if adapter:
                forwards[module] = partial(forward, module, partial(project, projections, adapter))
    return {module: forward for module, forward in forwards.items() if is_stock(module)}


def _is_llama_like(layer: nn.Module) -> bool:
    """Return whether the layer has exactly Llama's four parts, and all of them come from a model in `_SOURCES`."""
    parts = dict(layer.named_children())
    return parts.keys() == _PARTS and all(type(part).__module__ in _SOURCES for part in parts.values())


def _mlp(mlp: Any, projections: _Projections, states: Tensor) -> Any:
    """Compute a gated MLP, with the gate and up projections as one operation."""
    gate, up = projections(states)
    return mlp.down_proj(recomputable(partial(_GatedActivation.apply, mlp.act_fn), gate, up))


def _attention(
    attention: Any,
    projections: _Projections,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute self-attention over the prefix tree, with the query, key and value projections as one operation.

    `hidden_states` and the result are (1, nodes, hidden size). This has the signature of the module's own `forward`.
    """
    query, key, value = (states.unflatten(2, (-1, attention.head_dim)) for states in projections(hidden_states))
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    cos, sin = (_one_axis(attention, angles) for angles in position_embeddings)
    query, key = Rotation.apply(cos, sin, query, key)
    output, _ = tree_attention(
        attention,
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attention_mask,
        dropout=attention.attention_dropout if attention.training else 0.0,
        scaling=attention.scaling,
        # Qwen's layers each have their own window. Mistral's share one, whatever the config's layer types say.
        sliding_window=getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None)),
        **options,
    )
    return attention.o_proj(output.flatten(2)), None


def _one_axis(attention: Any, angles: Tensor) -> Tensor:
    """Return the rotary cosines or sines with shape (1, nodes, head size).

    Under M-RoPE they may come as (3, 1, nodes, head size). Each section of a head then takes one of the three axes.
    """
    if angles.ndim == 3:
        return angles
    sections = angles.split(2 * attention.config.rope_parameters["mrope_section"], -1)
    return torch.cat([section[number % 3] for number, section in enumerate(sections)], -1)


class _GatedActivation(torch.autograd.Function):
    """Computes `activation(gate) * up`, and keeps only `gate` and `up` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return activation(gate) * up

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            activated = ctx.activation(gate)
        (grad_gate,) = torch.autograd.grad(activated, gate, grad_output * up)
        return None, grad_gate, grad_output * activated

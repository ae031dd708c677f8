"""Implements `fused_layers`, which computes a Llama-like layer's norms, attention and MLP in fewer operations.

Each operation that is saved would have been one more pass over the activations in memory. The backward pass recomputes
the norms' outputs and the gated activation, which would otherwise be over a third of what a layer keeps for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
                forwards[norm] = partial(_norm, norm)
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


def _norm(norm: Any, states: Tensor) -> Any:
    return recomputable(torch.mul, _RmsNorm.apply(states, norm.variance_epsilon), norm.weight)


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
    query, key = _Rotation.apply(cos, sin, query, key)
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


class _RmsNorm(torch.autograd.Function):
    """Computes `x / sqrt(mean(x ** 2) + epsilon)` over the last axis."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, epsilon: float) -> Tensor:
        states_fp32 = states.float()
        length = torch.linalg.vector_norm(states_fp32, dim=-1, keepdim=True)
        factor = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        normed = (states_fp32 * factor).to(states.dtype)
        ctx.save_for_backward(normed, factor)
        return normed

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        normed, factor = ctx.saved_tensors
        normed, grad_normed = normed.float(), grad_output.float()
        projection = torch.linalg.vecdot(grad_normed, normed)[..., None]
        return torch.addcmul(grad_normed, normed, projection, value=-1 / normed.shape[-1]).mul_(factor), None


class _Rotation(torch.autograd.Function):
    """Applies the rotary position embedding to tensors of shape (1, nodes, heads, head size).

    The gradient of a rotation is the opposite rotation, so the backward pass needs only the angles.
    """

    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, *_rotated(grad_outputs, cos, sin, -1)


def _rotated(heads: Sequence[Tensor], cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, ...]:
    """Rotate each tensor by the angles if `direction` is 1, and back if it is -1."""
    half = cos.shape[-1] // 2
    cos, sin = cos[:, :, None], sin[:, :, None, :half]  # both halves have the same angles
    outputs = tuple(states * cos for states in heads)
    for states, output in zip(heads, outputs, strict=True):
        (first, second), (new_first, new_second) = states.chunk(2, -1), output.chunk(2, -1)
        new_first.addcmul_(second, sin, value=-direction)
        new_second.addcmul_(first, sin, value=direction)
    return outputs

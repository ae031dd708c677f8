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
from vlm_finetune.engine.kernels.fused_lora import is_plain_lora, project, recomputable, shared_adapter
from vlm_finetune.engine.kernels.joined_lora import JoinedLora
from vlm_finetune.engine.overrides import Forwards, is_stock
from vlm_finetune.engine.tree.attention import tree_attention
from vlm_finetune.engine.tree.decoding import Step

# The layers are recognised by name, since a short comparison would miss a layer that differs only in training, or
# only far into a long row.
_SOURCES = {
    f"transformers.models.{name}.modeling_{name}"
    for name in ("llama", "mistral", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_vl")
}
_PARTS = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}

_Projections = Callable[[Tensor], list[Tensor]]


def fused_layer_forwards(layers: Sequence[Any], final_norm: nn.Module | None = None) -> Forwards:
    """Return new forward functions for the norms, MLPs and attention modules of the Llama-like layers in `layers`.

    `final_norm` comes after the last layer, and gets one too if it is of the same kind as that layer's norms.
    """
    forwards: dict[nn.Module, Any] = {}
    for layer in filter(_is_llama_like, layers):
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [final_norm] if layer is layers[-1] and type(final_norm) is type(norms[0]) else []
        norms += [getattr(layer.self_attn, name) for name in ("q_norm", "k_norm") if hasattr(layer.self_attn, name)]
        forwards |= {norm: partial(rms_norm, norm) for norm in norms if not norm.weight.requires_grad}
        for module, forward, inputs, output in _blocks(layer):
            adapter = shared_adapter(inputs)
            if adapter:
                forwards[module] = partial(forward, module, partial(project, inputs, adapter), _each([output]))
    return {module: forward for module, forward in forwards.items() if is_stock(module)}


class DecodingLayers:
    """Makes the forward functions of the MLPs and attention modules for decoding, with or without an adapter.

    Create it while the modules have their own forward functions.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._blocks = [block for layer in filter(_is_llama_like, layers) for block in _blocks(layer)]
        self._blocks = [block for block in self._blocks if is_stock(block[0])]
        self._plain = {inner for module, *_ in self._blocks for inner in module.children() if is_plain_lora(inner)}

    def forwards(self) -> Forwards:
        """Return new forward functions, which are right for as long as the adapter does not change."""
        return {
            module: partial(forward, module, self._projections(inputs), self._projections([output]))
            for module, forward, inputs, output in self._blocks
        }

    def _projections(self, layers: list[nn.Module]) -> _Projections:
        return JoinedLora(layers) if self._plain.issuperset(layers) else _each(layers)


def _blocks(layer: Any) -> list[tuple[nn.Module, Callable[..., Any], list[nn.Module], nn.Module]]:
    """Return the layer's MLP and attention, each with its function, its input projections and its output projection."""
    mlp, attention = layer.mlp, layer.self_attn
    return [
        (mlp, _mlp, [mlp.gate_proj, mlp.up_proj], mlp.down_proj),
        (attention, _attention, [attention.q_proj, attention.k_proj, attention.v_proj], attention.o_proj),
    ]


def _each(layers: Sequence[nn.Module]) -> _Projections:
    return lambda states: [layer(states) for layer in layers]


def _is_llama_like(layer: nn.Module) -> bool:
    """Return whether the layer has exactly Llama's four parts, and all of them come from a model in `_SOURCES`."""
    parts = dict(layer.named_children())
    return parts.keys() == _PARTS and all(type(part).__module__ in _SOURCES for part in parts.values())


def _mlp(mlp: Any, projections: _Projections, down_projection: _Projections, states: Tensor) -> Tensor:
    """Compute a gated MLP, with the gate and up projections as one operation."""
    gate, up = projections(states)
    return down_projection(recomputable(partial(_GatedActivation.apply, mlp.act_fn), gate, up))[0]


def _attention(
    attention: Any,
    projections: _Projections,
    output_projection: _Projections,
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
    if isinstance(options["tree_layout"], Step):  # with so few tokens, a copy costs less than more operations
        (rotated,) = Rotation.apply(cos, sin, torch.cat([query, key], 2))
        query, key = rotated.split([query.shape[2], key.shape[2]], 2)
    else:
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
    return output_projection(output.flatten(2))[0], None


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

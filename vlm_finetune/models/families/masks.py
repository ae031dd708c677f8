"""Decides from a model's config whether its attention pattern allows packing.

The start-up comparison cannot decide this, since some patterns differ from ours only in rows longer than its own.
"""

from transformers import PreTrainedConfig

_TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SPAN_SETTINGS = ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size", "local_attention")

HONOURED_WINDOWS = {
    "cohere2",
    "cohere_compass_text",
    "exaone4",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "ministral",
    "mistral",
    "olmo3",
    "phi3",
    "qwen2",
    "qwen2_5_vl_text",
    "qwen2_vl_text",
    "qwen3",
    "starcoder2",
    "step3p5",
}
"""The text model types whose sliding window is known to work with packing. The tests try each with longer rows."""

INDEXED = ("qwen4_moe_text", "qwen4_text")
"""The text model types whose `indexed_attention` layers we can pack."""

MIXERS = {
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", *INDEXED), "linear_attention"),
    **dict.fromkeys(("lfm2", "lfm2_moe"), "conv"),
}
"""For each model type, the type of its layers that mix tokens without attention and that we can pack.

The key is the model type, because other models use the same layer types for other computations.
"""


def mixer_type(text: PreTrainedConfig) -> str | None:
    """Return the type of the model's layers that keep a state in place of keys and values, if we can pack them."""
    kind = MIXERS.get(text.model_type)
    return kind if kind and kind in text.layer_types else None


def why_mask_is_unknown(text: PreTrainedConfig) -> str | None:
    """Return why tree attention may not reproduce this text model's attention mask, or None if it does."""
    unknown = set(getattr(text, "layer_types", None) or ()) - _TREE_LAYER_TYPES - {mixer_type(text)}
    if text.model_type in INDEXED:
        unknown.discard("indexed_attention")
    if unknown:
        return f"the model has {', '.join(sorted(unknown))} layers"
    for name in _SPAN_SETTINGS:
        is_tested = name == "sliding_window" and text.model_type in HONOURED_WINDOWS
        if getattr(text, name, None) and not is_tested:
            return f"the model limits its attention by {name}, which is untested for {text.model_type}"
    return None

"""Rules out packing for attention patterns that differ from ours only in rows longer than the start-up probe's."""

from transformers import PreTrainedConfig

_TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SPAN_SETTINGS = ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size", "local_attention")

HONOURED_WINDOWS = {
    *("cohere2", "gemma2", "gemma3_text", "gemma4_text", "ministral", "mistral", "olmo3", "phi3"),
    *("qwen2", "qwen2_5_vl_text", "qwen2_vl_text", "qwen3", "starcoder2"),
}
"""The text model types that the tests pack with a window shorter than their rows."""


def why_mask_is_unknown(text: PreTrainedConfig) -> str | None:
    if other := set(getattr(text, "layer_types", None) or ()) - _TREE_LAYER_TYPES:
        return f"the model has {', '.join(sorted(other))} layers"
    for name in _SPAN_SETTINGS:
        if getattr(text, name, None) and not (name == "sliding_window" and text.model_type in HONOURED_WINDOWS):
            return f"the model limits its attention by {name}, which is untested for {text.model_type}"
    return None

"""Defines the sizes of the benchmark's random Qwen2-VL, which the code of `doctor` builds."""

from pathlib import Path
from typing import Any

import transformers as hf

from vlm_finetune.commands.doctor import random_qwen

IMAGE_TOKENS = 256
_2B: dict[str, dict[str, Any]] = {
    "text": {
        **{"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
        "vocab_size": 151_936,
    },
    "tower": {"depth": 32, "embed_dim": 1280, "num_heads": 16},
}
SHAPE_7B: dict[str, dict[str, Any]] = {
    "text": {
        **{"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "num_attention_heads": 28},
        **{"num_key_value_heads": 4, "vocab_size": 152_064},
    },
    "tower": _2B["tower"],
}
_SMALL: dict[str, dict[str, Any]] = {
    "text": {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    "tower": {"depth": 1, "embed_dim": 16, "num_heads": 2},
}


def save_model(folder: Path, device: str, small: bool, shape: dict[str, dict[str, Any]] = _2B) -> Path:
    """Save a random Qwen2-VL in `folder`, by default of the 2B size. With `small`, it is tiny, for trying a script."""
    return random_qwen.save_model(folder, _SMALL if small else shape, device)


def model_config(tokenizer: hf.PreTrainedTokenizerFast, small: bool) -> hf.Qwen2VLConfig:
    return random_qwen.model_config(tokenizer, _SMALL if small else _2B)

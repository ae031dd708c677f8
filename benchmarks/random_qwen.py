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
_SMALL: dict[str, dict[str, Any]] = {
    "text": {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    "tower": {"depth": 1, "embed_dim": 16, "num_heads": 2},
}


def save_model(folder: Path, device: str, small: bool) -> Path:
    """Save a random Qwen2-VL of the 2B size in `folder`. With `small`, it is tiny, for trying the script out."""
    return random_qwen.save_model(folder, _SMALL if small else _2B, device)


def model_config(tokenizer: hf.PreTrainedTokenizerFast, small: bool) -> hf.Qwen2VLConfig:
    return random_qwen.model_config(tokenizer, _SMALL if small else _2B)

"""Sets up 4-bit and int8 weights with bitsandbytes, for QLoRA (Dettmers et al. 2023, arXiv:2305.14314)."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.anatomy import language_head, language_modules


def quantisation_config(outline: PreTrainedModel, settings: ModelSettings, dtype: torch.dtype) -> BitsAndBytesConfig:
    """Return a config that quantises the language model except its head. Image features are then not affected.

    `outline` is the model on the meta device.
    """
    body = language_modules(outline) - {language_head(outline)}
    skipped = [name for name, module in outline.named_modules() if isinstance(module, nn.Linear) and module not in body]
    return BitsAndBytesConfig(
        load_in_4bit=settings.use_4bit,
        load_in_8bit=settings.use_8bit,
        llm_int8_skip_modules=skipped,
        bnb_4bit_quant_type=settings.quant_type,
        bnb_4bit_use_double_quant=settings.nested_quant,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,  # FSDP2 shards floating-point tensors alone
    )


def forbid_repacking(model: nn.Module) -> None:
    """Stop the CPU kernels of bitsandbytes from making changes that would break training.

    On CPUs with AVX512-BF16, a pass in eval mode would repack 4-bit weights into a layout that has no backward pass.
    """
    module: Any
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "init_8bit_state") and module.weight.device.type == "cpu":
            # The CPU's int8 kernel writes to an fp16 input, which the layers before it keep for their backward pass.
            module.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(),))


def is_prequantised(config: Any) -> bool:
    """Return whether the model's weights were saved in a quantised form."""
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))

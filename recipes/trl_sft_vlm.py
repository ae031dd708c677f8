"""Follows TRL's sft_vlm.py, which trains all of Llama 3.2 Vision under ZeRO-3.

It needs the deepspeed extra, and several --devices. For LoRA, add --use_adapters.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "meta-llama/Llama-3.2-11B-Vision-Instruct"
    config.model.precision = "bf16"
    config.model.full = True
    config.model.gradient_checkpointing = True
    config.data.dataset = "HuggingFaceH4/llava-instruct-mix-vsft"
    config.data.eval_split = "test"
    config.data.train_on = "all"
    config.data.mbs = 8
    config.data.gbs = 64
    config.trainer.strategy = "deepspeed"
    return config

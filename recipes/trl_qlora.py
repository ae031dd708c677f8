"""Follows TRL's QLoRA example, which trains a text model with 4-bit weights on a column of plain text."""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "Qwen/Qwen3-8B-Base"
    config.model.precision = "fp16"
    config.model.use_4bit = True
    config.lora.alpha = 32
    config.lora.dropout = 0.05
    config.data.dataset = "ybelkada/oasst1-tiny-subset"
    config.data.split = "train[:1%]"
    config.data.max_length = 512
    config.data.truncate = True
    config.data.mbs = 1
    config.data.gbs = 4
    config.optimizer.lr = 2e-4
    config.trainer.max_epochs = 3
    return config

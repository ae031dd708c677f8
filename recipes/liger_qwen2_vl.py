"""Follows Liger's Qwen2-VL example, which trains the whole model on questions about diagrams.

It needs the liger extra and a GPU. For LoRA, add --use_adapters --lr 2e-4.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "Qwen/Qwen2-VL-2B-Instruct"
    config.model.precision = "bf16"
    config.model.max_image_tokens = 256
    config.model.full = True
    config.model.use_liger = True
    config.data.dataset = "HuggingFaceM4/the_cauldron"
    config.data.config = "ai2d"
    config.data.one_row_per_question = True
    config.data.val_fraction = 0.1
    config.data.train_on = "all"
    config.data.max_length = 512
    config.data.truncate = True
    config.data.mbs = 8
    config.data.gbs = 32
    config.optimizer.lr = 6e-6
    config.optimizer.weight_decay = 0.05
    config.schedule.name = "cosine"
    config.schedule.warmup_fraction = 0.1
    config.trainer.max_epochs = 1
    config.efficiency.report = True
    return config

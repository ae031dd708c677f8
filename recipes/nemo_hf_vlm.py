"""Follows NeMo's Hugging Face VLM example, in which Qwen2-VL learns to describe game items.

Add --use-4bit for QLoRA.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "Qwen/Qwen2-VL-2B-Instruct"
    config.model.precision = "bf16"
    config.lora.targets = ["*_proj"]
    config.data.dataset = "quintend/rdr-items"
    config.data.split = "train[:10]"
    config.data.prompt = "Describe accurately the given image."
    config.data.prompt_first = True
    config.data.train_on = "all"
    config.data.mbs = 1
    config.data.gbs = 2
    config.optimizer.name = "adam"
    config.optimizer.lr = 1e-5
    config.schedule.name = "constant"
    config.trainer.gradient_clip_val = 0.5
    config.trainer.max_steps = 100
    return config

"""Teaches SmolVLM-256M to find shapes that the package draws itself. For your own boxes, add --dataset."""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.model.max_image_tokens = 64
    config.data.dataset = "builtin:shapes"
    config.data.val_fraction = 0.2
    config.data.gbs = 4
    config.optimizer.lr = 1e-3
    config.trainer.max_epochs = 4
    config.evaluation.compare = True
    return config

"""Teaches SmolVLM2-256M-Video to say how a shape changes and moves, in clips that the package draws itself."""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    config.data.dataset = "builtin:motion"
    config.data.split = "train[:128]"
    config.data.video_frames = 2
    config.data.gbs = 8
    config.optimizer.lr = 5e-4
    config.trainer.max_epochs = 4
    config.evaluation.max_new_tokens = 8
    return config

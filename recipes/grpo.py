"""Trains with GRPO on the parcel labels of the quickstart. chrF gives partial credit until answers are exact."""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.max_image_tokens = 64
    config.objective.name = "grpo"
    config.objective.rewards = ["exact_match", "chrf"]
    config.objective.max_new_tokens = 12
    config.data.dataset = "builtin:parcels"
    config.data.val_fraction = 0.25
    config.data.gbs = 4
    config.optimizer.lr = 2e-4  # ten times the default, since this short run starts from the base model
    config.trainer.max_epochs = 1
    return config

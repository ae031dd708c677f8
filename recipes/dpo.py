"""Trains with DPO on the parcel labels of the quickstart. The rejected answer is that of another parcel."""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.max_image_tokens = 64
    config.objective.name = "dpo"
    config.objective.sft_weight = 0.2  # alone, DPO ranks the answers without teaching their form
    config.data.dataset = "builtin:parcel-pairs"
    config.data.val_fraction = 0.25
    config.data.gbs = 8
    config.optimizer.lr = 2e-4  # ten times the default, since this short run starts from the base model
    return config

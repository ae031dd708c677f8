"""Teaches SmolVLM-256M to read parcel labels that the package draws itself.

It takes a few minutes on two CPU cores.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.model.max_image_tokens = 64
    config.data.dataset = "builtin:parcels"
    config.data.val_fraction = 0.5  # 20 images, the fewest that get a confidence interval
    config.evaluation.compare = True
    config.evaluation.max_new_tokens = 12
    return config

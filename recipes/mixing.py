"""Trains SmolVLM-256M on parcel labels and invoices at once. A third of the rows are invoices.

It needs the pdf extra. For your own data, pass --dataset and --mix, which replaces the list below.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.model.max_image_tokens = 64
    config.data.dataset = "builtin:parcels"
    config.data.mix = [{"dataset": "builtin:invoices", "weight": 0.5}]
    config.data.val_fraction = 0.25
    config.data.gbs = 8
    config.optimizer.lr = 5e-4
    config.trainer.max_epochs = 2
    config.evaluation.compare = True
    config.evaluation.max_new_tokens = 16
    return config

"""Teaches SmolVLM-256M to read invoices of two pages, which the package draws as PDFs. It needs the pdf extra.

For your own files, pass --dataset. Small print also needs a higher --max-image-tokens, such as 640.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config.model.max_image_tokens = 64
    config.data.dataset = "builtin:invoices"
    config.data.val_fraction = 0.25
    config.data.gbs = 8
    config.optimizer.lr = 5e-4
    config.evaluation.compare = True
    return config

"""Trains under NeMo's experiment manager, with NeMo's cosine schedule. It needs the nemo extra.

Run the same command again after a stop, and the run continues.
"""

import fiddle as fdl

from vlm_finetune import default_recipe


def recipe() -> fdl.Config:
    config = default_recipe()
    config.data.dataset = "builtin:parcels"
    config.nemo.exp_manager = True
    config.nemo.name = "vlm_finetune"
    config.nemo.max_time_per_run = "00:03:55:00"
    config.nemo.schedule = "CosineAnnealing"
    config.nemo.schedule_options = {"warmup_ratio": 0.05}
    return config

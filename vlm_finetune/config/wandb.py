"""Weights & Biases."""

from dataclasses import dataclass

from vlm_finetune.config.section import Section


@dataclass(kw_only=True, slots=True)
class WandbSettings(Section):
    pass

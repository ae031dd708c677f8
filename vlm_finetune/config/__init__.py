"""Declares and validates the settings of a run. Importing this package does not import torch."""

from vlm_finetune.config.settings import Settings

__all__ = ["Settings"]

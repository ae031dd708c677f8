"""Typed settings and their validation. Importing this package does not import torch."""

from vlm_finetune.config.settings import Settings

__all__ = ["Settings"]

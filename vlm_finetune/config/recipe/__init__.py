"""Loads, changes, builds and saves recipes. A recipe is a fiddle config of `Settings`.

No other package imports fiddle.
"""

from vlm_finetune.config.recipe.building import Recipe, build_settings, default_recipe
from vlm_finetune.config.recipe.loading import load_recipe, saved_code, saved_settings
from vlm_finetune.config.recipe.serialization import to_json

__all__ = ["Recipe", "build_settings", "default_recipe", "load_recipe", "saved_code", "saved_settings", "to_json"]

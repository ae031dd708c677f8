"""Opens an adapter or a model that has no run folder, as `FinetuneModule.save`, PEFT or transformers writes it."""

import sys
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import ADAPTER_CONFIG
from vlm_finetune.config.model import LoraSettings
from vlm_finetune.utils.errors import UserError, raise_together

_OUR_NAMES = {"r": "rank", "lora_alpha": "alpha"}
_MUST_BE_KNOWN = ("modules_to_save", "bias", "init_lora_weights")
"""The adapter's options that tell whether training has changed or copied the base model's weights."""


def bare_settings(folder: Path, adapter: dict[str, Any] | None, base: str | None) -> Settings:
    """Return the settings with which to open a folder that has no recipe.

    Args:
        folder: The folder of the adapter or of the whole model.
        adapter: The content of its `adapter_config.json`, or None for a whole model.
        base: The value of --model, if it was given.
    """
    settings = Settings()
    settings.model.max_image_tokens = sys.maxsize  # the processor stays as it was saved, here or with the base
    settings.model.max_stretch = None  # a processor that a run has saved brings that run's padding with it
    if adapter is None:
        settings.model.full, settings.model.name = True, base or str(folder.absolute())
        return settings
    if adapter.get("peft_type") != "LORA":
        raise UserError(f"{folder} contains an adapter of type {adapter.get('peft_type')}. Only LoRA can be opened.")
    name = base or adapter.get("base_model_name_or_path")
    if not name:
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base model. Pass --model.")
    settings.model.name, settings.model.revision = name, None if base else adapter.get("revision")
    renamed = {ours: adapter[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in adapter}
    settings.lora = LoraSettings.collect(**renamed, **{key: adapter[key] for key in _MUST_BE_KNOWN if key in adapter})
    problems = [*settings.value_problems(), *LoraSettings(extra=adapter).conflicts()]
    raise_together(f"{folder / ADAPTER_CONFIG} cannot be used: {problem}" for problem in problems)
    return settings


def has_processor(folder: Path, reads_images: bool) -> bool:
    """Tell whether the folder has its own processor or, for a text model, its own tokenizer."""
    names = ("processor_config.json", "preprocessor_config.json") if reads_images else ("tokenizer_config.json",)
    return any((folder / name).is_file() for name in names)

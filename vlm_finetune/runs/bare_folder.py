"""An adapter or a model without its run folder: what `FinetuneModule.save`, PEFT or transformers writes."""

import sys
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import ADAPTER_CONFIG
from vlm_finetune.config.model import LoraSettings
from vlm_finetune.utils.errors import UserError, raise_together

_OUR_NAMES = {"r": "rank", "lora_alpha": "alpha"}
_MUST_BE_KNOWN = ("bias", "init_lora_weights")
"""They say whether the base model is whole beneath the adapter."""


def bare_settings(folder: Path, adapter: dict[str, Any] | None, base: str | None) -> Settings:
    """`adapter` is the content of its config, and `base` is --model."""
    settings = Settings()
    settings.model.max_image_tokens = sys.maxsize  # the processor stays as it was saved, here or with the base
    if adapter is None:
        settings.model.full, settings.model.name = True, base or str(folder.absolute())
        return settings
    if adapter.get("peft_type") != "LORA":
        raise UserError(f"{folder} holds an adapter of type {adapter.get('peft_type')}. Only LoRA can be opened.")
    if not (name := base or adapter.get("base_model_name_or_path")):
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base model. Pass --model.")
    settings.model.name, settings.model.revision = name, None if base else adapter.get("revision")
    own = {ours: adapter[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in adapter}
    settings.lora = LoraSettings.collect(**own, **{key: adapter[key] for key in _MUST_BE_KNOWN if key in adapter})
    problems = [*settings.value_problems(), *LoraSettings(extra=adapter).conflicts()]
    raise_together(f"{folder / ADAPTER_CONFIG} cannot be used: {problem}" for problem in problems)
    return settings


def has_processor(folder: Path, reads_images: bool) -> bool:
    names = ("processor_config.json", "preprocessor_config.json") if reads_images else ("tokenizer_config.json",)
    return any((folder / name).is_file() for name in names)

"""Decides which weights a run trains: an adapter, perhaps with the end of the vision side, or the whole model."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.models.anatomy import (
    connector_names,
    is_audio,
    last_blocks,
    vision_parameters,
)
from vlm_finetune.models.families import Family
from vlm_finetune.models.lora import add_lora, copied_modules
from vlm_finetune.utils.errors import UserError, raise_together


def make_trainable(base: PreTrainedModel, family: Family, settings: Settings) -> nn.Module:
    """Return `base` wrapped in a `PeftModel`. With `--full`, return `base` itself, with the right weights unfrozen."""
    connector = connector_names(base) if settings.model.trains_connector else []
    if settings.model.trains_connector and not connector:
        flag = "--train-connector" if settings.model.train_connector else "--train-vision-layers"
        raise UserError(f"{flag} needs a model with a connector after a vision tower. Drop the flag.")
    if settings.model.full:
        for name, parameter in vision_parameters(base).items():
            parameter.requires_grad_(not settings.model.freeze_vision and not is_audio(name))
        for part in (*map(base.get_submodule, connector), *last_blocks(base, settings.model.train_vision_layers or 0)):
            part.requires_grad_(True)
        return base
    modules_to_save = copied_modules(settings.lora.extra)
    raise_together(_unknown_modules(base, modules_to_save))
    if connector:
        extra = settings.lora.extra | {"modules_to_save": modules_to_save + connector}
        settings = replace(settings, lora=replace(settings.lora, extra=extra))
    return add_lora(base, family, settings)


def _unknown_modules(base: PreTrainedModel, names: list[str]) -> Iterator[str]:
    """Yield a message for each name in `lora.modules_to_save` that matches no module. PEFT would silently ignore it."""
    for wanted in names:
        if not any(f".{name}".endswith(f".{wanted}") for name, _ in base.named_modules()):
            yield f"lora.modules_to_save: the model has no module {wanted!r}. Give the end of a name, such as lm_head."

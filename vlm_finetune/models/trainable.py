"""Which weights a run trains: an adapter, the connector beside it, or all of them."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.models.anatomy import language_modules, vision_parameters, vision_tower
from vlm_finetune.models.families import Family
from vlm_finetune.models.lora import add_lora
from vlm_finetune.utils.errors import UserError, raise_together


def make_trainable(base: PreTrainedModel, family: Family, settings: Settings) -> nn.Module:
    """A `PeftModel`, or with `--full` the model itself."""
    connector = connector_names(base) if settings.model.train_connector else []
    if settings.model.train_connector and not connector:
        raise UserError("--train-connector needs a model with a connector after a vision tower. Drop the flag.")
    if settings.model.full:
        for name, parameter in vision_parameters(base).items():
            parameter.requires_grad_(not settings.model.freeze_vision and not _is_audio(name))
        for name in connector:
            base.get_submodule(name).requires_grad_(True)
        return base
    whole = list(settings.lora.extra.get("modules_to_save") or [])
    raise_together(_whole_module_problems(base, whole))
    if connector:
        extra = settings.lora.extra | {"modules_to_save": whole + connector}
        settings = replace(settings, lora=replace(settings.lora, extra=extra))
    return add_lora(base, family, settings)


def connector_names(model: PreTrainedModel) -> list[str]:
    """The modules between the tower and the language model. Qwen keeps them inside its tower, as mergers."""
    tower = vision_tower(model)
    if tower is None:
        return []
    language = language_modules(model)

    def search(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            inside = set(child.modules())
            if child in language or _is_audio(name) or next(child.parameters(), None) is None:
                continue
            if parent is tower and "merger" not in name:
                continue
            if tower in inside or inside & language or isinstance(child, nn.ModuleList):
                yield from search(child, f"{prefix}{name}.")
            else:
                yield prefix + name

    return list(search(model, ""))


def _is_audio(name: str) -> bool:
    """No row reaches the audio side of a model that has one."""
    return "audio" in name


def _whole_module_problems(base: PreTrainedModel, names: list[str]) -> Iterator[str]:
    """PEFT passes over a name that matches nothing."""
    for wanted in names:
        if not any(f".{name}".endswith(f".{wanted}") for name, _ in base.named_modules()):
            yield f"lora.modules_to_save: the model has no module {wanted!r}. Give the end of a name, such as lm_head."

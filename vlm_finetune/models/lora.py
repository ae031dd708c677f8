"""LoRA through PEFT, with globs for its targets."""

from fnmatch import fnmatchcase

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vlm_finetune.config import Settings
from vlm_finetune.errors import UserError, first_line, raise_together
from vlm_finetune.models.anatomy import language_modules, vision_tower
from vlm_finetune.models.families import Family


def add_lora(model: PreTrainedModel, family: Family, settings: Settings) -> PeftModel:
    lora, train_vision = settings.lora, settings.model.train_vision
    globs = family.default_targets(train_vision) if lora.targets is None else lora.targets
    try:
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=resolve_targets(model, globs, train_vision),
            revision=settings.model.revision,
            **lora.extra,
        )
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"PEFT refuses the lora settings: {first_line(error)}") from error


def resolve_targets(model: PreTrainedModel, globs: list[str], train_vision: bool) -> list[str]:
    """The full names of the linear layers that the globs match. A glob may match any dotted tail of a name."""
    language = language_modules(model) - {model.get_output_embeddings()}
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    in_language = [name for name, module in linear.items() if module in language]
    in_tower: list[str] = []
    if train_vision:
        if (tower := vision_tower(model)) is None:
            raise UserError("--train-vision needs a model with a vision tower. Drop the flag.")
        tower_modules = set(tower.modules())
        in_tower = [name for name, module in linear.items() if module in tower_modules]
    candidates = in_language + in_tower
    where = "the language model or the vision tower" if train_vision else "the language model"
    if not globs:
        raise UserError(f"lora.targets is empty. The layers in {where} are: {_kinds(candidates)}.")
    raise_together(
        f"lora.targets: {glob!r} matches no layer in {where}. The layers there are: {_kinds(candidates)}."
        for glob in globs
        if not any(_matches(name, glob) for name in candidates)
    )
    targets = [name for name in candidates if any(_matches(name, glob) for glob in globs)]
    if train_vision and not set(targets) & set(in_tower):
        raise UserError(
            f"--train-vision: {', '.join(globs)} matches no layer in the vision tower. "
            f"Add some of these with --set lora.targets: {_kinds(in_tower)}."
        )
    return targets


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _kinds(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))

"""LoRA through PEFT, with globs for its targets."""

from fnmatch import fnmatchcase

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vlm_finetune.config import Settings
from vlm_finetune.models.anatomy import language_head, language_modules, vision_tower
from vlm_finetune.models.families import Family
from vlm_finetune.utils.errors import UserError, first_line, raise_together
from vlm_finetune.utils.terminal import warn_once

_missing_by_build: dict[tuple[tuple[str, type], ...], list[str]] = {}
"""A run builds its model twice, first as an outline, and the trial of loading is slow."""


def add_lora(model: PreTrainedModel, family: Family, settings: Settings) -> PeftModel:
    lora, train_vision = settings.lora, settings.model.train_vision
    if lora.extra.get("init_lora_weights") == "mica" and (flag := settings.model.quantisation_flag):
        raise UserError(f"lora.init_lora_weights=mica decomposes weights that {flag} packs. Keep one.")
    if lora.modules:
        targets = lora.modules
    elif lora.targets is None:
        targets = default_targets(model, family, train_vision)
    else:
        targets = resolve_targets(model, lora.targets, train_vision)
    tuned = _with_adapter(model, targets, settings)
    if not (lost := _lost_on_loading(tuned)):
        return tuned
    loses = f"in a {model.config.model_type} it loses {len(lost)} of the layers, such as {lost[0]}"
    if settings.model.family_table < 2:  # a saved run, whose checkpoints hold them
        warn_once(f"PEFT will not load this run's adapter whole: {loses}. A new run leaves them out.")
        return tuned
    rest = [name for name in targets if name not in lost]
    if rest and not lora.modules and lora.targets is None and adapter_switches_off(settings):
        return _with_adapter(tuned.unload(), rest, settings)
    raise UserError(
        f"PEFT would not load the adapter back: {loses}. Choose others with --set lora.targets, or pass --full."
    )


def _lost_on_loading(tuned: PeftModel) -> list[str]:
    """PEFT renames an adapter's weights by the rules for the model's old checkpoints, and some then fit no layer."""
    build = tuple((name, type(module)) for name, module in tuned.named_modules())
    if build not in _missing_by_build:
        found = set_peft_model_state_dict(tuned, get_peft_model_state_dict(tuned, save_embedding_layers=False))
        _missing_by_build[build] = found.missing_keys if found.unexpected_keys else []
    layers = (name.partition(".lora_")[0] for name in _missing_by_build[build] if ".lora_" in name)
    return list(dict.fromkeys(name.removeprefix("base_model.model.") for name in layers))


def _with_adapter(model: PreTrainedModel, targets: list[str] | str, settings: Settings) -> PeftModel:
    lora = settings.lora
    try:
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=targets,
            revision=settings.model.revision,
            **lora.extra,
        )
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"PEFT refuses the lora settings: {first_line(error)}") from error


def is_tuned(name: str, parameter: nn.Parameter) -> bool:
    """Whether it must be saved. MiCA freezes its B, and another device or dtype would not find the same one again."""
    return parameter.requires_grad or ".lora_" in name


def default_targets(model: PreTrainedModel, family: Family, train_vision: bool) -> list[str]:
    """`*_proj`, or every linear layer of a language model or a tower that has other names, as T5 and GPT-2 do."""
    in_language, in_tower = _linear_layers(model, train_vision)
    # Mamba's kernels read these weights directly, so PEFT refuses them.
    in_language = [name for name in in_language if not name.endswith(("mixer.out_proj", "mamba.out_proj"))]
    targets = []
    for names, globs in ((in_language, ["*_proj"]), (in_tower, ["*_proj", *family.tower_targets])):
        matched = [name for name in names if any(_matches(name, glob) for glob in globs)]
        reaches_queries = any("q" in name.removesuffix(".linear").rpartition(".")[2] for name in matched)
        targets += matched if reaches_queries else names
    return targets


def resolve_targets(model: PreTrainedModel, globs: list[str], train_vision: bool) -> list[str]:
    """The full names of the linear layers that the globs match. A glob may match any dotted tail of a name."""
    in_language, in_tower = _linear_layers(model, train_vision)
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


def _linear_layers(model: PreTrainedModel, train_vision: bool) -> tuple[list[str], list[str]]:
    """Their names in the language model, without its head, and in the tower if that is trained."""
    language = language_modules(model) - {language_head(model)}
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    in_language = [name for name, module in linear.items() if module in language]
    if not train_vision:
        return in_language, []
    if (tower := vision_tower(model)) is None:
        raise UserError("--train-vision needs a model with a vision tower. Drop the flag.")
    tower_modules = set(tower.modules())
    return in_language, [name for name, module in linear.items() if module in tower_modules]


def _matches(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _kinds(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))


def adapter_switches_off(settings: Settings) -> bool:
    """Whether the base model is still whole beneath the adapter. PiSSA, for one, moves part of it into the adapter."""
    bias, start = settings.lora.extra.get("bias", "none"), settings.lora.extra.get("init_lora_weights", True)
    return bias == "none" and start in (True, False, "gaussian") and not settings.model.full

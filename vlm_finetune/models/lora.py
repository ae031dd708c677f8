"""Adds a LoRA adapter with PEFT, and chooses the layers that it adapts.

LoRA freezes a layer's weight W and trains two small matrices, so that the layer computes with `W + (alpha / rank) * B @
A` (Hu et al. 2021, arXiv:2106.09685).
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vlm_finetune.config import Settings
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.adapter_names import with_saved_names
from vlm_finetune.models.anatomy import connector_names, language_head, language_modules, last_blocks, vision_tower
from vlm_finetune.models.families import Family
from vlm_finetune.utils.errors import UserError, first_line, raise_together
from vlm_finetune.utils.terminal import warn_once

_RANDOM_STARTS = (True, False, "gaussian", "orthogonal")
"""The values of `init_lora_weights` that neither read nor change the base weights."""
_CHOOSERS = re.compile(r"\.(indexer|router)\.|\.(gate|router|shared_expert_gate)$")
"""Matches the layers that choose experts or tokens. A small change there flips a choice, and some have no gradient."""
_missing_by_structure: dict[tuple[tuple[str, type], ...], list[str]] = {}
"""The results of `_lost_on_loading`, by the model's structure. The check is slow, and a run builds its model twice."""


def add_lora(model: PreTrainedModel, family: Family, settings: Settings) -> PeftModel:
    """Wrap the model with a fresh adapter. Raise `UserError` if PEFT would not be able to load that adapter again.

    Where the user has not chosen the targets, the layers that PEFT cannot load are left out instead.
    """
    lora, flag = settings.lora, settings.model.quantisation_flag
    if flag and lora.extra.get("init_lora_weights") == "mica":
        raise UserError(f"lora.init_lora_weights=mica decomposes weights that {flag} packs. Keep one.")
    if lora.modules:
        targets = lora.modules
    elif lora.targets is None:
        targets = default_targets(model, family, settings.model)
    else:
        targets = resolve_targets(model, lora.targets, settings.model)
    tuned = _with_adapter(model, targets, settings)
    lost = _lost_on_loading(tuned, family)
    if not lost:
        return tuned
    loses = f"in a {model.config.model_type} it loses {len(lost)} of the layers, such as {lost[0]}"
    if settings.model.family_table < 2:  # a saved run, whose checkpoints include these layers
        warn_once(f"PEFT will not load this run's adapter whole: {loses}. A new run leaves them out.")
        return tuned
    rest = [name for name in targets if name not in lost]
    if rest and not lora.modules and lora.targets is None and adapter_switches_off(settings):
        return _with_adapter(tuned.unload(), rest, settings)
    raise UserError(
        f"PEFT would not load the adapter back: {loses}. Choose others with --set lora.targets, or pass --full."
    )


def _lost_on_loading(tuned: PeftModel, family: Family) -> list[str]:
    """Return the names of the adapted layers whose weights PEFT would drop when it loads the saved adapter.

    PEFT renames an adapter's weights by the rules for the model's old checkpoints, and some then fit no layer.
    """
    structure = tuple((name, type(module)) for name, module in tuned.named_modules())
    if structure not in _missing_by_structure:
        saved = with_saved_names(get_peft_model_state_dict(tuned, save_embedding_layers=False), family)
        result = set_peft_model_state_dict(tuned, saved)
        _missing_by_structure[structure] = result.missing_keys if result.unexpected_keys else []
    layers = (name.partition(".lora_")[0] for name in _missing_by_structure[structure] if ".lora_" in name)
    return list(dict.fromkeys(name.removeprefix("base_model.model.") for name in layers))


def _with_adapter(model: PreTrainedModel, targets: list[str] | str, settings: Settings) -> PeftModel:
    """Call PEFT to adapt these layers. `targets` is a list of module names or a regular expression."""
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
    """Return whether this parameter must be saved with the run.

    That is every trained parameter, and also a frozen LoRA matrix. MiCA freezes its B, and another device or dtype
    would not compute the same one again.
    """
    return parameter.requires_grad or ".lora_" in name


def default_targets(model: PreTrainedModel, family: Family, settings: ModelSettings) -> list[str]:
    """Return the full names of the layers that LoRA adapts by default.

    In the language model, these are all linear layers but the head and those that choose experts or tokens. In the
    vision tower, and in runs from before edition 3 of the family table, they are those that match `*_proj`.
    """
    in_language, in_tower = _linear_layers(model, settings)
    # Mamba's kernels read these weights directly, so PEFT refuses them.
    in_language = [name for name in in_language if not name.endswith(("mixer.out_proj", "mamba.out_proj"))]
    if settings.family_table < 3:
        in_language = _projections(in_language, ())
    else:
        in_language = [name for name in in_language if not _CHOOSERS.search(name)]
        if settings.train_vision:  # some towers contain the connector, which that flag leaves frozen
            connector = tuple(f"{name}." for name in connector_names(model))
            in_tower = [name for name in in_tower if not f"{name}.".startswith(connector)]
    return in_language + _projections(in_tower, family.tower_targets)


def _projections(names: list[str], more_globs: tuple[str, ...]) -> list[str]:
    """Return the names that match `*_proj` or these globs, or all names if those miss the attention's queries."""
    matched = [name for name in names if any(_matches(name, glob) for glob in ("*_proj", *more_globs))]
    reaches_queries = any("q" in name.removesuffix(".linear").rpartition(".")[2] for name in matched)
    return matched if reaches_queries else names


def resolve_targets(model: PreTrainedModel, globs: list[str], settings: ModelSettings) -> list[str]:
    """Return the full names of the linear layers that the globs match. Raise `UserError` if a glob matches none."""
    in_language, in_tower = _linear_layers(model, settings)
    candidates = in_language + in_tower
    where = "the language model or the vision tower" if in_tower else "the language model"
    if not globs:
        raise UserError(f"lora.targets is empty. The layers in {where} are: {_kinds(candidates)}.")
    raise_together(
        f"lora.targets: {glob!r} matches no layer in {where}. The layers there are: {_kinds(candidates)}."
        for glob in globs
        if not any(_matches(name, glob) for name in candidates)
    )
    targets = [name for name in candidates if any(_matches(name, glob) for glob in globs)]
    if in_tower and not set(targets) & set(in_tower):
        flag = "--train-vision" if settings.train_vision else "--train-vision-layers"
        raise UserError(
            f"{flag}: {', '.join(globs)} matches no layer in the vision tower. "
            f"Add some of these with --set lora.targets: {_kinds(in_tower)}."
        )
    return targets


def _linear_layers(model: PreTrainedModel, settings: ModelSettings) -> tuple[list[str], list[str]]:
    """Return the names of the linear layers in the language model, except its head, and in the vision tower.

    The second list has only the part of the tower that `settings` adapt, and so is usually empty.
    """
    language = language_modules(model) - {language_head(model)}
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    in_language = [name for name, module in linear.items() if module in language]
    if not settings.train_vision:
        parts = last_blocks(model, settings.train_vision_layers or 0)
    elif tower := vision_tower(model):
        parts = [tower]
    else:
        raise UserError("--train-vision needs a model with a vision tower. Drop the flag.")
    tower_modules = {module for part in parts for module in part.modules()}
    return in_language, [name for name, module in linear.items() if module in tower_modules]


def _matches(name: str, glob: str) -> bool:
    """Return whether the glob matches a module's full name, or the end of it after any dot."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}")


def _kinds(names: list[str]) -> str:
    """Return the distinct last parts of these module names as one text, such as "q_proj, k_proj"."""
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))


def reads_base_weights(options: Mapping[str, Any]) -> bool:
    """Return whether PEFT computes an adapter with these `LoraConfig` options from the values of the base weights."""
    is_random = options.get("init_lora_weights", True) in _RANDOM_STARTS
    return not is_random or any(map(options.get, ("use_dora", "trainable_token_indices", "layer_replication")))


def copied_modules(options: Mapping[str, Any]) -> list[str]:
    """Return the ends of the names of the modules that PEFT copies into an adapter with these options."""
    return list(options.get("modules_to_save") or [])


def adapter_switches_off(settings: Settings) -> bool:
    """Return whether disabling the adapter gives exactly the base model.

    It does not after `--full`, with trained biases, or with a method such as PiSSA that moves part of the base weights
    into the adapter.
    """
    bias, init = settings.lora.extra.get("bias", "none"), settings.lora.extra.get("init_lora_weights", True)
    return bias == "none" and init in _RANDOM_STARTS and not settings.model.full

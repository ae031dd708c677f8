"""Loads a model's weights and makes it ready to train."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.anatomy import language_head, language_modules, vision_parameters, vision_tower
from vlm_finetune.models.init_from import fill_adapter, with_adapter_merged
from vlm_finetune.models.quantisation import forbid_repacking, is_prequantised, quantisation_config, quantising_device
from vlm_finetune.models.spec import ModelSpec, hub_options, loading_errors
from vlm_finetune.models.trainable import make_trainable
from vlm_finetune.utils.errors import UserError, raise_together

CPU = torch.device("cpu")


def load_base_model(
    spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype, device: torch.device = CPU
) -> PreTrainedModel:
    """The pretrained model, quantised if `settings` say so.

    It is on torch's default device, unless it is quantised (on `device`) or split over GPUs (if `device` is one).
    """
    options: dict[str, Any] = hub_options(settings) | spec.family.config_changes(spec.processor, spec.config)
    if settings.quantisation_flag:
        options["quantization_config"] = quantisation_config(outline_base(spec, settings), settings, dtype)
        options["device_map"] = {"": device}
    if settings.device_map and device.type == "cuda":
        options["device_map"] = settings.device_map
    with loading_errors(settings.name):
        model, report = spec.auto_class.from_pretrained(
            spec.name,
            dtype=dtype,
            attn_implementation=settings.attn_implementation,
            output_loading_info=True,
            use_kernels=False,  # or each switch to eval mode could fetch kernels with no backward, and undo Liger's
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"The model {settings.name} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "and would train with random ones. Download or save it again."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError(f"The model {settings.name} does not fit on these GPUs together. Try --use-4bit.")
    forbid_repacking(model)
    return model


def load_trainable_model(
    spec: ModelSpec, settings: Settings, dtype: torch.dtype, device: torch.device = CPU
) -> nn.Module:
    """Frozen weights have `dtype`. Trainable ones are fp32, and the same on every rank."""
    if settings.model.quantisation_flag:
        device = quantising_device(outline_base(spec, settings.model), device, settings.trainer.shards)
    start = InitSource.find(settings.model.init_from) if settings.model.init_from else None
    if start and start.is_full and not settings.model.full:
        raise UserError(f"--init-from {start.name} has trained the whole model. Pass --full.")
    first = replace(spec, name=str(start.folder)) if start and start.is_full else spec
    base = load_base_model(first, settings.model, torch.float32 if settings.model.full else dtype, device)
    if start and settings.model.full and not start.is_full:
        base = with_adapter_merged(base, start)
    if settings.model.gradient_checkpointing:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name came in transformers 5.23
            base.gradient_checkpointing_enable({"use_reentrant": False})
        base.disable_input_require_grads()  # PEFT adds the hooks again, and only the newest can be removed
    torch.manual_seed(settings.seed)
    with CPU:  # Lightning may have made a GPU the default, and each kind of GPU draws other numbers
        model = make_trainable(base, spec.family, settings)
    if settings.model.gradient_checkpointing:
        base.disable_input_require_grads()  # only the reentrant kind needs them, and they pull in the frozen tower
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
        elif settings.model.full:
            parameter.data = parameter.data.to(dtype)
    if start and isinstance(model, PeftModel):
        fill_adapter(model, start)
    model.train()
    if (tower := vision_tower(base)) and not any(parameter.requires_grad for parameter in tower.parameters()):
        tower.eval()  # a frozen tower gives one output for one image
    return model


def outline_model(spec: ModelSpec, settings: Settings) -> nn.Module:
    """The trainable model on the meta device: its shapes, at no cost in memory."""
    base = outline_base(spec, settings.model)
    raise_together(_quantisation_problems(spec, base, settings))
    with torch.device("meta"):
        return make_trainable(base, spec.family, settings)


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model, with any adapter's layers in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def trains_vision(model: PreTrainedModel) -> bool:
    return any(parameter.requires_grad for parameter in vision_parameters(model).values())


def outline_base(spec: ModelSpec, settings: ModelSettings) -> PreTrainedModel:
    with torch.device("meta"), loading_errors(settings.name):
        return spec.auto_class.from_config(copy.deepcopy(spec.config), trust_remote_code=settings.trust_remote_code)


def _quantisation_problems(spec: ModelSpec, base: PreTrainedModel, settings: Settings) -> Iterator[str]:
    model, trainer = settings.model, settings.trainer
    if is_prequantised(spec.config):
        sharding = f"--strategy {trainer.strategy}" if trainer.shards else None
        for flag in filter(None, ["--full" if model.full else None, model.quantisation_flag, sharding]):
            yield f"The model {model.name} is quantised already. Drop {flag}, or start from its unquantised original."
    if model.quantisation_flag:
        body = language_modules(base) - {language_head(base)}
        for wanted in settings.lora.extra.get("modules_to_save") or []:
            named = [module for name, module in base.named_modules() if f".{name}".endswith(f".{wanted}")]
            if any(isinstance(layer, nn.Linear) and layer in body for module in named for layer in module.modules()):
                yield f"lora.modules_to_save trains {wanted}, which {model.quantisation_flag} quantises. Keep one."

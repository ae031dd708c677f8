"""Loads a model's weights and makes it ready to train."""

import copy

import torch
import transformers
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.errors import UserError
from vlm_finetune.models.anatomy import vision_parameters, vision_tower
from vlm_finetune.models.lora import add_lora
from vlm_finetune.models.spec import AUTO_CLASSES, ModelSpec, hub_options, loading_errors


def load_base_model(spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype) -> PreTrainedModel:
    """The pretrained model, on the CPU."""
    with loading_errors(settings.name):
        model, report = getattr(transformers, AUTO_CLASSES[spec.kind]).from_pretrained(
            spec.name,
            dtype=dtype,
            attn_implementation=settings.attn_implementation,
            output_loading_info=True,
            **hub_options(settings),
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"The model {settings.name} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "and would train with random ones. Download or save it again."
        )
    return model


def load_trainable_model(spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> nn.Module:
    """Frozen weights have `dtype`. Trainable ones are fp32, and the same on every rank."""
    base = load_base_model(spec, settings.model, dtype)
    if settings.model.gradient_checkpointing:
        base.activation_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(settings.seed)
    model = add_lora(base, spec.family, settings)
    if settings.model.gradient_checkpointing:
        base.disable_input_require_grads()  # only the reentrant kind needs them, and they pull in the frozen tower
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    model.train()
    if (tower := vision_tower(base)) and not trains_vision(base):
        tower.eval()  # a frozen tower gives one output for one image
    return model


def outline_model(spec: ModelSpec, settings: Settings) -> nn.Module:
    """The trainable model on the meta device: its shapes, at no cost in memory."""
    with torch.device("meta"):
        with loading_errors(settings.model.name):
            base = getattr(transformers, AUTO_CLASSES[spec.kind]).from_config(
                copy.deepcopy(spec.config), trust_remote_code=settings.model.trust_remote_code
            )
        return add_lora(base, spec.family, settings)


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model, with any adapter's layers in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def trains_vision(model: PreTrainedModel) -> bool:
    return any(parameter.requires_grad for parameter in vision_parameters(model).values())

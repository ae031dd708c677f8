"""Loads a model in three steps: build, shard and fill.

1. **Build** (`build_model`) reads the pretrained weights, and adds a fresh adapter or unfreezes what `--full` trains.
2. **Shard** splits the weights over the ranks. The strategy does this (`Parallelism.shard`). One device and DDP skip
   it. FSDP2 builds a model whose weights are unread (`unread.py`), and reads only its own shards in this step.
3. **Fill** (`fill_model`) writes the adapter of `--init-from` into the model, whether or not that is sharded.

`engine.setup.load_network` runs the steps for training. `load_trainable_model` runs them for one device.
"""

import copy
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
from vlm_finetune.models.checkpointing import checkpoint_all_layers
from vlm_finetune.models.init_from import fill_adapter, with_adapter_merged
from vlm_finetune.models.lora import adapter_switches_off, copied_modules
from vlm_finetune.models.overflow import guard_against_overflow
from vlm_finetune.models.quantisation import forbid_repacking, is_prequantised, quantisation_config
from vlm_finetune.models.spec import ModelSpec, hub_options, loading_errors
from vlm_finetune.models.trainable import make_trainable
from vlm_finetune.models.vision_cut import find_cut
from vlm_finetune.utils.errors import UserError, raise_together

CPU, META = torch.device("cpu"), torch.device("meta")


def load_base_model(
    spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype, device: torch.device = CPU
) -> PreTrainedModel:
    """Load the pretrained model with no adapter, quantised if `settings` say so.

    The model is on torch's default device, with three exceptions. A quantised model is on `device`. With
    `settings.device_map`, the model is split over the GPUs, if `device` is one. With `META`, no weight is read.
    """
    options: dict[str, Any] = hub_options(settings) | spec.family.config_changes(spec.processor, spec.config)
    if settings.quantisation_flag:
        options["quantization_config"] = quantisation_config(outline_base(spec, settings), settings, dtype)
    if settings.quantisation_flag or device == META:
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
    missing = sorted(report["missing_keys"])
    if missing:
        raise UserError(
            f"The model {settings.name} lacks {len(missing)} of its weights, such as {missing[0]}, "
            "and would train with random ones. Download or save it again."
        )
    if device != META and any(parameter.is_meta for parameter in model.parameters()):
        raise UserError(f"The model {settings.name} does not fit on these GPUs together. Try --use-4bit.")
    forbid_repacking(model)
    spec.family.mend(model)
    if dtype == torch.float16 or settings.full:  # --full loads fp32 weights, whatever it computes in
        guard_against_overflow(model, spec.family)
    return model


def load_training_base(
    spec: ModelSpec, settings: Settings, dtype: torch.dtype, device: torch.device = CPU
) -> PreTrainedModel:
    """Load the model that training starts from, with no adapter. `build_model` can adapt it any number of times.

    This is the pretrained model, except with `--full` and `--init-from`. Then it is the earlier run's whole model, or
    the pretrained model with that run's adapter merged in.
    """
    source = InitSource.find(settings.model.init_from) if settings.model.init_from else None
    dtype = torch.float32 if settings.model.full else dtype
    base = load_base_model(starting_spec(spec, settings.model), settings.model, dtype, device)
    if source and settings.model.full and not source.is_full:
        base = with_adapter_merged(base, source)
    return base


def starting_spec(spec: ModelSpec, settings: ModelSettings) -> ModelSpec:
    """Return the spec of the files that training starts from: `spec`, or that of a whole model in `--init-from`."""
    source = InitSource.find(settings.init_from) if settings.init_from else None
    if not (source and source.is_full):
        return spec
    if not settings.full:
        raise UserError(f"--init-from {source.name} has trained the whole model. Pass --full.")
    return replace(spec, name=str(source.folder), commit=None)


def build_model(
    spec: ModelSpec,
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device = CPU,
    base: PreTrainedModel | None = None,
) -> nn.Module:
    """Return the base model with a fresh adapter, or with `--full` the unfrozen model. This is step 1 of loading.

    Frozen weights have `dtype`. Trainable weights are fp32, and equal on all ranks.

    Pass a `base` from `load_training_base` to skip reading the files. It is left unchanged, so it can be passed again
    with other LoRA settings. The result shares its memory, unless training would change the base weights.
    """
    if base is None:
        base = load_training_base(spec, settings, dtype, device)
    elif adapter_switches_off(settings):
        base = _copy_sharing_weights(base)
    else:
        base = copy.deepcopy(base)
    return adapt_model(base, spec, settings, dtype)


def adapt_model(base: PreTrainedModel, spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> nn.Module:
    """Add the adapter to `base` or unfreeze it, in place, and set each part's dtype and training mode."""
    torch.manual_seed(settings.seed)
    with CPU:  # Lightning may have made a GPU the default, and each kind of GPU draws other numbers
        model = make_trainable(base, spec.family, settings)
    if settings.model.gradient_checkpointing:
        checkpoint_all_layers(base)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
        elif settings.model.full:
            parameter.data = parameter.data.to(dtype)
    model.train()
    tower, cut = vision_tower(base), find_cut(base, settings)
    if tower is not None and (cut or not any(parameter.requires_grad for parameter in tower.parameters())):
        tower.eval()  # so that its frozen part always gives the same features for an image
    for module in cut.tail if cut else ():
        module.train()
    return model


def fill_model(model: nn.Module, settings: Settings) -> None:
    """Replace the fresh adapter's weights with those of `--init-from`, if it is set. This is step 3 of loading.

    If the model is sharded, call this on every rank.
    """
    if settings.model.init_from and isinstance(model, PeftModel):
        fill_adapter(model, InitSource.find(settings.model.init_from))


def load_trainable_model(
    spec: ModelSpec, settings: Settings, dtype: torch.dtype, device: torch.device = CPU
) -> nn.Module:
    """Build and fill a model for one device, where there is nothing to shard."""
    model = build_model(spec, settings, dtype, device)
    fill_model(model, settings)
    return model


def _copy_sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the model's modules whose weights use the same memory as the original's."""
    # `deepcopy` takes the copy of an object from this dict, if the object's id is in it.
    copies: dict[int, Any] = {}
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:  # a new parameter, so that moving or casting it leaves the original alone
            copies[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad)
        else:  # a quantised weight, which carries its scales
            copies[id(parameter)] = parameter
    return copy.deepcopy(model, copies)


def outline_model(spec: ModelSpec, settings: Settings) -> nn.Module:
    """Return the trainable model on the meta device, which has every weight's shape and takes no memory.

    Raise `UserError` if the LoRA or quantisation settings do not suit the model.
    """
    base = outline_base(spec, settings.model)
    raise_together(_quantisation_problems(spec, base, settings))
    with torch.device("meta"):
        return make_trainable(base, spec.family, settings)


def unwrap(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside a `PeftModel`, with the adapter's layers still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def trains_vision(model: PreTrainedModel) -> bool:
    """Return whether any weight of the vision tower or the connector is trained."""
    return any(parameter.requires_grad for parameter in vision_parameters(model).values())


def outline_base(spec: ModelSpec, settings: ModelSettings) -> PreTrainedModel:
    """Return the base model on the meta device, without an adapter."""
    with torch.device("meta"), loading_errors(settings.name):
        return spec.auto_class.from_config(copy.deepcopy(spec.config), trust_remote_code=settings.trust_remote_code)


def _quantisation_problems(spec: ModelSpec, base: PreTrainedModel, settings: Settings) -> Iterator[str]:
    """Yield a message for each setting that cannot be combined with this model's quantisation."""
    model, trainer = settings.model, settings.trainer
    if is_prequantised(spec.config):
        sharding = f"--strategy {trainer.strategy}" if trainer.shards else None
        for flag in filter(None, ["--full" if model.full else None, model.quantisation_flag, sharding]):
            yield f"The model {model.name} is quantised already. Drop {flag}, or start from its unquantised original."
    yield from quantised_copies(base, settings)


def quantised_copies(base: PreTrainedModel, settings: Settings) -> Iterator[str]:
    """Yield a message for each module that the adapter has a whole copy of, and that would be quantised."""
    model = settings.model
    if model.quantisation_flag:
        body = language_modules(base) - {language_head(base)}
        quantised = {module for module in body if isinstance(module, nn.Linear)}
        for wanted in copied_modules(settings.lora.extra):
            matches = [module for name, module in base.named_modules() if f".{name}".endswith(f".{wanted}")]
            if any(quantised.intersection(module.modules()) for module in matches):
                yield f"lora.modules_to_save trains {wanted}, which {model.quantisation_flag} quantises. Keep one."

"""Decides where a saved model's weights go, before they are loaded: on one device, over all GPUs, or nowhere."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from accelerate.hooks import remove_hook_from_module
from rich.filesize import decimal
from transformers import PreTrainedModel

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.devices import USABLE_SHARE, free_bytes
from vlm_finetune.models.footprint import scale_bytes, weight_bytes
from vlm_finetune.models.loading import outline_base
from vlm_finetune.models.quantisation import is_prequantised
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.models.weight_files import weight_files
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import say


def placed(
    spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype, device: torch.device, may_spread: bool = True
) -> ModelSettings:
    """Return the settings with which to load the model. They spread it over all GPUs if `device` is too small.

    Raises:
        UserError: The weights do not fit into the free memory. The message says what would make them fit.
    """
    need, room = model_bytes(spec, settings, dtype), free_bytes(device)
    count = torch.cuda.device_count() if device.type == "cuda" else 1
    spreads = may_spread and count > 1 and (bool(settings.device_map) or need > USABLE_SHARE * room)
    if spreads:
        room = sum(free_bytes(torch.device("cuda", number)) for number in range(count))
    if need > room:
        where = f"the {count} GPUs have" if spreads else "the GPU has" if device.type == "cuda" else "this machine has"
        remedies = list(_remedies(spec, settings, dtype, room))
        if count > 1 and not may_spread:
            remedies.insert(0, "drop --devices, so that one model is spread over all GPUs")
        raise UserError(
            f"The model's weights need {decimal(need)} of memory, and {where} {decimal(room)} free.\n"
            f"To make them fit, {', or '.join([*remedies, 'use a machine with more memory'])}."
        )
    if spreads and not settings.device_map:
        say(f"The model's {decimal(need)} are spread over {count} GPUs.")
    return replace(settings, device_map="auto") if spreads else settings


def model_bytes(spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype) -> int:
    """Return the bytes of the model's weights, once they are loaded with these settings."""
    if is_prequantised(spec.config):
        return sum(path.stat().st_size for path in weight_files(spec))
    outline = outline_base(spec, settings).requires_grad_(False)
    return round(sum(weight_bytes(outline, settings, dtype.itemsize).values()) + scale_bytes(outline, settings))


def _remedies(spec: ModelSpec, settings: ModelSettings, dtype: torch.dtype, room: int) -> Iterator[str]:
    """Yield the mildest flags with which the weights fit into `room` bytes, if there are any."""
    in_4_bits = replace(settings, use_4bit=True, use_8bit=False)
    for flags, changed, changed_dtype in (
        ("--precision bf16", settings, torch.bfloat16),
        ("--use-4bit", in_4_bits, dtype),
        ("--use-4bit --precision bf16", in_4_bits, torch.bfloat16),
    ):
        need = model_bytes(spec, changed, changed_dtype)
        if need <= room:
            yield f"pass {flags} ({decimal(need)})"
            return


def unhook_inside_layers(model: PreTrainedModel) -> None:
    """Remove a device map's hooks from the modules inside each language layer that lies on one device.

    The layer's own hook moves its inputs. The inner hooks would rule out `fused_lora`, so 16 bits would round a small
    adapter away, and a spread model would answer differently.
    """
    for layer in language_layers(model):
        if "forward" in vars(layer) and len({parameter.device for parameter in layer.parameters()}) == 1:
            for module in list(layer.modules())[1:]:
                remove_hook_from_module(module)
                if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
                    del module.forward

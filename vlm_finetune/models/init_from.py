"""Puts the adapter that `--init-from` names into a model. On the meta device, this only checks that it fits."""

from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from vlm_finetune.config.init_from import InitSource
from vlm_finetune.models.anatomy import language_head
from vlm_finetune.models.lora import is_tuned
from vlm_finetune.utils.errors import UserError, first_line, raise_together

_MEND = "If the adapter belongs to another model, pass that one as --model."


def fill_adapter(model: PeftModel, start: InitSource) -> None:
    raise_together(_other_scales(model, start))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    try:
        weights = _read(start, shapes_only=all(each.is_meta for each in parameters.values()))
        # PEFT saves whole embeddings beside an adapter that reaches them. The result would not hold them.
        for name in [name for name in weights if name in parameters and not is_tuned(name, parameters[name])]:
            if not _is_same(weights.pop(name), parameters[name]):
                raise UserError(
                    f"--init-from {start.name} also replaces the base model's {name}. "
                    "`export` the adapter, and pass the result as --model."
                )
        found = set_peft_model_state_dict(model, weights)
    except torch.OutOfMemoryError:
        raise
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {start.adapter_file}: {first_line(error)}. Copy it again.") from error
    except (KeyError, RuntimeError) as error:
        detail = str(error).splitlines()[:2][-1].strip()
        raise UserError(f"--init-from {start.name} does not fit the model: {detail}\n{_MEND}") from error
    tuned = {name for name, parameter in model.named_parameters() if is_tuned(name, parameter)}
    if misfits := [*found.unexpected_keys, *(name for name in found.missing_keys if name in tuned)]:
        raise UserError(
            f"--init-from {start.name} does not fit the model: {len(misfits)} weights are in only one of them, "
            f"such as {misfits[0]}.\n{_MEND}"
        )


def with_adapter_merged(base: PreTrainedModel, start: InitSource) -> PreTrainedModel:
    """For `--full`."""
    ends = base.get_input_embeddings(), language_head(base)
    try:
        model = get_peft_model(base, LoraConfig.from_pretrained(str(start.folder)))
    except ValueError as error:
        raise UserError(f"--init-from {start.name} does not fit the model: {first_line(error)}\n{_MEND}") from error
    if ends[0].weight is ends[1].weight and ends != (base.get_input_embeddings(), language_head(base)):
        raise UserError(
            f"--init-from {start.name} changes the embeddings or the head, which --full trains as one weight. "
            "Drop --full, or `export` the adapter and pass the result as --model."
        )
    fill_adapter(model, start)
    merged: PreTrainedModel = model.unload() if base.device.type == "meta" else model.merge_and_unload()
    return merged.requires_grad_(True)


def _other_scales(model: PeftModel, start: InitSource) -> Iterator[str]:
    """What changes the model and shows in no weight's shape. Only settings that were made by hand can differ."""
    built, saved = model.peft_config["default"], start.adapter_config
    for key in ("r", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"):
        ours, theirs = getattr(built, key), saved.get(key)
        if ours != theirs and theirs is not None and not (key == "init_lora_weights" and theirs is False):
            yield f"--init-from {start.name} has {key}={theirs}, and the lora settings give {ours}. Make them the same."


def _read(start: InitSource, shapes_only: bool) -> dict[str, Tensor]:
    with safe_open(start.adapter_file, "pt") as file:
        names = file.keys()
        if shapes_only:
            return {name: torch.empty(file.get_slice(name).get_shape(), device="meta") for name in names}
        return {name: file.get_tensor(name) for name in names}


def _is_same(saved: Tensor, own: Tensor) -> bool:
    """To the rounding of 16 bits."""
    return saved.shape == own.shape and (own.is_meta or torch.allclose(saved.to(own), own, rtol=1e-2, atol=1e-6))

"""Loads the adapter that `--init-from` names into a model. On the meta device, this only checks that it fits."""

from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from vlm_finetune.config.init_from import InitSource
from vlm_finetune.models.adapter_names import set_adapter_weights
from vlm_finetune.models.anatomy import language_head
from vlm_finetune.models.lora import is_tuned
from vlm_finetune.models.shards import accepting_whole_values, whole_shape, whole_value
from vlm_finetune.utils.errors import UserError, first_line, raise_together

_ADVICE = "If the adapter belongs to another model, pass that one as --model."


def fill_adapter(model: PeftModel, start: InitSource) -> None:
    """Copy the saved adapter's weights into the model's adapter. Raise `UserError` if they do not fit.

    The model may be sharded. Call this on every rank then.
    """
    raise_together(_config_differences(model, start))
    tuned = {name: parameter for name, parameter in model.named_parameters() if is_tuned(name, parameter)}
    try:
        weights = _read_weights(start, shapes_only=all(parameter.is_meta for parameter in model.parameters()))
        _drop_base_weights(weights, model, start)
        with accepting_whole_values(model, list(tuned.values())):
            result = set_adapter_weights(model, weights)
    except torch.OutOfMemoryError:
        raise
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {start.adapter_file}: {first_line(error)}. Copy it again.") from error
    except (KeyError, RuntimeError) as error:
        detail = str(error).splitlines()[:2][-1].strip()  # torch names the first misfit on its second line
        raise UserError(f"--init-from {start.name} does not fit the model: {detail}\n{_ADVICE}") from error
    misfits = [*result.unexpected_keys, *(name for name in result.missing_keys if name in tuned)]
    if misfits:
        raise UserError(
            f"--init-from {start.name} does not fit the model: {len(misfits)} weights are in only one of them, "
            f"such as {misfits[0]}.\n{_ADVICE}"
        )


def with_adapter_merged(base: PreTrainedModel, start: InitSource) -> PreTrainedModel:
    """Return `base` with the saved adapter merged into its weights, as the starting point for `--full`."""
    embeddings, head = base.get_input_embeddings(), language_head(base)
    try:
        model = get_peft_model(base, LoraConfig.from_pretrained(str(start.folder)))
    except ValueError as error:
        raise UserError(f"--init-from {start.name} does not fit the model: {first_line(error)}\n{_ADVICE}") from error
    adapts_either = base.get_input_embeddings() is not embeddings or language_head(base) is not head
    if embeddings.weight is head.weight and adapts_either:
        raise UserError(
            f"--init-from {start.name} changes the embeddings or the head, which --full trains as one weight. "
            "Drop --full, or `export` the adapter and pass the result as --model."
        )
    fill_adapter(model, start)
    merged: PreTrainedModel = model.unload() if base.device.type == "meta" else model.merge_and_unload()
    return merged.requires_grad_(True)


def _config_differences(model: PeftModel, start: InitSource) -> Iterator[str]:
    """Yield a message for each LoRA option that differs from the saved adapter's and shows in no weight's shape.

    `--init-from` copies these options into the settings, so they differ only in settings that were made by hand.
    """
    built, saved = model.peft_config["default"], start.adapter_config
    for key in ("r", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"):
        ours, theirs = getattr(built, key), saved.get(key)
        if ours != theirs and theirs is not None and not (key == "init_lora_weights" and theirs is False):
            yield f"--init-from {start.name} has {key}={theirs}, and the lora settings give {ours}. Make them the same."


def _read_weights(start: InitSource, shapes_only: bool) -> dict[str, Tensor]:
    """Return the saved adapter's tensors by name. With `shapes_only`, they are empty tensors on the meta device."""
    with safe_open(start.adapter_file, "pt") as file:
        names = file.keys()
        if shapes_only:
            return {name: torch.empty(file.get_slice(name).get_shape(), device="meta") for name in names}
        return {name: file.get_tensor(name) for name in names}


def _drop_base_weights(weights: dict[str, Tensor], model: PeftModel, start: InitSource) -> None:
    """Remove the copies of frozen base weights from `weights`. Raise `UserError` if one differs from the model's.

    PEFT saves whole embeddings beside an adapter that reaches them. This run's result would not include them.
    """
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in weights and not is_tuned(name, parameter) and not _is_same(weights.pop(name), parameter):
            raise UserError(
                f"--init-from {start.name} also replaces the base model's {name}. "
                "`export` the adapter, and pass the result as --model."
            )


def _is_same(saved: Tensor, parameter: Tensor) -> bool:
    """Return whether a saved tensor equals a parameter, up to the rounding of 16 bits."""
    if saved.shape != whole_shape(parameter):
        return False
    if parameter.is_meta:
        return True
    value = whole_value(parameter, parameter.device)
    return torch.allclose(saved.to(value), value, rtol=1e-2, atol=1e-6)

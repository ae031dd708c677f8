"""Renames an adapter's weights between the names in a file and the names of the model's layers."""

from pathlib import Path
from typing import Any

from peft import PeftModel, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vlm_finetune.models.families import Family

_PEFT_PREFIX = "base_model.model."


def set_adapter_weights(model: PeftModel, weights: dict[str, Tensor]) -> Any:
    """Copy saved weights into the model's adapter, and return torch's lists of missing and unexpected names.

    transformers has renamed the layers of many models, and PEFT follows only some of these changes. Names that fit no
    layer are therefore renamed as transformers renames those of an old model's weights.
    """
    result = set_peft_model_state_dict(model, weights)
    if not result.unexpected_keys:
        return result
    rules = [rule for rule in get_model_conversion_mapping(model.get_base_model()) if isinstance(rule, WeightRenaming)]
    renamed = {
        _PEFT_PREFIX + rename_source_key(name.removeprefix(_PEFT_PREFIX), rules, [])[0]: value
        for name, value in weights.items()
    }
    second_result = set_peft_model_state_dict(model, renamed)
    return result if second_result.unexpected_keys else second_result


def with_saved_names(weights: dict[str, Tensor], family: Family) -> dict[str, Tensor]:
    """Return an adapter's weights under the names from which PEFT loads them back."""
    return {family.saved_name(name) if ".lora_" in name else name: value for name, value in weights.items()}


def rename_in_file(path: Path, family: Family) -> None:
    """Rewrite the adapter file that PEFT has saved, if the family saves its weights under other names."""
    with safe_open(path, "pt") as file:
        names = file.keys()
    if any(family.saved_name(name) != name for name in names):
        save_file(with_saved_names(load(path.read_bytes()), family), path, metadata={"format": "pt"})

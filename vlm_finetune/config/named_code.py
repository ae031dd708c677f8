"""Entries of a saved config that make the libraries import code without asking."""

from pathlib import Path
from typing import Any

from vlm_finetune.utils.errors import UserError


def refuse_code_in(path: Path, values: dict[str, Any], mend: str, inside: str = "") -> None:
    """Kernels on the Hub, and PEFT's Megatron module."""
    for key, value in values.items():
        is_kernel = "_implementation" in inside + key and isinstance(value, str) and "/" in value
        if is_kernel or (key == "megatron_config" and value):
            raise UserError(f"{path} sets {key}, which would load the code that it names. {mend}")
        if isinstance(value, dict):
            refuse_code_in(path, value, mend, inside + key)

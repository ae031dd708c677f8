"""Chooses the dtype that a run computes in."""

import torch
from transformers import PreTrainedConfig

from vlm_finetune.config.model import Precision
from vlm_finetune.utils.errors import UserError, first_line

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Parts of the names of model types whose activations or gradients are reported to pass fp16's largest number.
_OVERFLOW_FP16 = ("gemma", "glm4", "gpt_oss", "qwen3_5", "qwen3_moe", "qwen3_next", "qwen3_vl_moe", "t5")


def choose_precision(precision: Precision, device: str, config: PreTrainedConfig) -> tuple[torch.dtype, str]:
    """Return the dtype to compute in, and the reason for it, as a clause without a full stop."""
    if device == "cuda" and torch.cuda.is_available():
        _require_driver()
    if precision == "bf16" and device == "cpu" and not bf16_is_fast(device):
        return torch.bfloat16, "--precision asks for it, though fp32 is many times quicker on this CPU"
    if precision != "auto":
        return DTYPES[precision], "--precision asks for it"
    hardware = "this CPU" if device == "cpu" else "this GPU"
    if bf16_is_fast(device):
        return torch.bfloat16, f"{hardware} has fast bf16"
    if device != "cuda":
        return torch.float32, f"{hardware} has no fast bf16"
    for model_type in (config.model_type, config.get_text_config().model_type):
        if any(part in model_type for part in _OVERFLOW_FP16):
            return torch.float32, f"this GPU has no fast bf16, and {model_type} models overflow fp16"
    return torch.float16, "this GPU has no fast bf16, and fp16 takes half the memory of fp32"


def compute_dtype(precision: Precision, device: str, config: PreTrainedConfig) -> torch.dtype:
    """Return the dtype that `choose_precision` picks, without the reason."""
    return choose_precision(precision, device, config)[0]


def precision_name(dtype: torch.dtype) -> str:
    """Return the value of `--precision` that stands for this dtype, such as "bf16"."""
    return next(name for name, known in DTYPES.items() if known == dtype)


def bf16_is_fast(device: str) -> bool:
    """Return whether this type of device has hardware support for bf16 on this machine."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        # Without these instructions, a bf16 matrix product is about a hundred times slower than fp32.
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return False


def _require_driver() -> None:
    """Start CUDA, and raise `UserError` if that fails.

    Lightning has torch count GPUs without starting CUDA, so a driver that is too old would not show until later.
    """
    try:
        torch.cuda.current_device()
    except RuntimeError as error:
        raise UserError(
            f"torch sees a GPU and cannot use it: {first_line(error)}\nThis torch is built for CUDA "
            f"{torch.version.cuda}. Update the driver (CUDA 13 needs 580 or newer), install a torch that is built for "
            "an older CUDA, or pass --accelerator cpu."
        ) from error


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context in which the fp32 trainable weights are cast to `dtype`, which the frozen weights already have.

    Autocast's cache is off, since it would keep a whole copy of every weight that was gathered from its shards.
    """
    return torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32, cache_enabled=False)

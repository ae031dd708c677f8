"""The device and the dtype that a run computes in."""

import torch

from vlm_finetune.config.model import Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def device_type(accelerator: str) -> str:
    if accelerator == "gpu":
        return "mps" if torch.backends.mps.is_available() else "cuda"
    if accelerator != "auto":
        return accelerator
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def compute_dtype(precision: Precision, device: str) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    return torch.bfloat16 if bf16_is_fast(device) else torch.float32


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def bf16_is_fast(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "cpu" and hasattr(torch.cpu, "get_capabilities"):
        # Without these instructions, a bf16 matrix product is about a hundred times slower than fp32.
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return False


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Frozen weights have the compute dtype already; this brings the fp32 trainable ones down to it.

    Its cache would keep a whole copy of every weight that was gathered from its shards.
    """
    return torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32, cache_enabled=False)

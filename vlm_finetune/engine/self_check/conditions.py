"""All that the start-up comparison's verdict depends on."""

import math
import os
import platform
import sys
import zlib
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, distributed, nn

import vlm_finetune
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.self_check.probe import probe_rows
from vlm_finetune.engine.vision.encoder import tensor_digest
from vlm_finetune.models.shards import local_part

_KERNEL_VARIABLES = ("ATEN_", "CUBLAS", "DNNL_", "MKL_", "NVIDIA_TF32", "ONEDNN_", "TORCH_ALLOW_TF32", "TRITON_")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_SUMMED_WORDS = 4096


def conditions_of(network: Network) -> list[Any] | None:
    """On this rank. None where a weight is a tensor of some library's own kind, whose bytes cannot be read."""
    named = dict(chain(network.named_parameters(), network.named_buffers()))
    values = [local_part(tensor).data for tensor in named.values()]
    if any(type(value) is not Tensor or value.is_meta for value in values):
        return None
    weights = [
        (name, tensor.requires_grad, type(tensor), value.shape, value.dtype, _checksum(value))
        for (name, tensor), value in zip(named.items(), values, strict=True)
    ]
    return [weights, _build(network), _inputs(network), _machine({value.device for value in values}), _software()]


def _checksum(value: Tensor) -> str:
    """Of sums that wrap. Every bit counts, at the speed of the device's memory, which a hash of it all is far from."""
    words = value.contiguous().reshape(-1).view(_WORDS[min(value.element_size(), 4)])
    return tensor_digest(words.view(-1, math.gcd(len(words), _SUMMED_WORDS)).sum(1, dtype=words.dtype))


def _build(network: Network) -> list[Any]:
    """With the source of its layers, since remote code and an edited library have no version of their own."""
    adapters = [
        {name: sorted(value) if isinstance(value, set) else value for name, value in config.to_dict().items()}
        for config in getattr(network.model, "peft_config", {}).values()
    ]
    layers = [(type(module), _home(module), module.extra_repr()) for module in network.modules()]
    files = [getattr(sys.modules.get(home), "__file__", None) for home in sorted({home for _, home, _ in layers})]
    sources = [_source_checksum(Path(file)) for file in files if file]
    liger = network.liger and sorted(network.liger.kernels)
    return [network.base.config.to_json_string(), network.dtype, adapters, layers, sources, liger]


def _home(module: nn.Module) -> str:
    return getattr(module.forward, "__module__", type(module).__module__)


def _inputs(network: Network) -> list[Any]:
    """The rows themselves stand for the tokenizer, the template, what is trained on, and whether clips are met."""
    spec = network.encoder.spec
    with TemporaryDirectory() as folder:
        rows = probe_rows(network.encoder, Path(folder))
    tokens = [(row.text, row.input_ids.tolist(), row.supervised.tolist()) for row in rows]
    return [tokens, type(spec.family), spec.image_fingerprint(), spec.tokenizer.pad_token_id]


def _machine(devices: set[torch.device]) -> list[Any]:
    backends = torch.backends
    return [
        platform.platform(),
        dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else platform.node(),
        sorted(torch.cuda.get_device_name(each) if each.type == "cuda" else each.type for each in devices),
        torch.get_num_threads(),
        distributed.get_world_size() if distributed.is_initialized() else 1,
        [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)],  # type: ignore[attr-defined]
        torch.are_deterministic_algorithms_enabled(),
        {name: value for name, value in os.environ.items() if name.startswith(_KERNEL_VARIABLES)},
    ]


@cache
def _software() -> list[Any]:
    """Every installed package, since a model takes kernels from whichever it finds. Folders' names hold versions."""
    packages = {found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")}
    own = sorted(Path(vlm_finetune.__file__).parent.rglob("*.py"))
    return [sys.version, torch.__version__, sorted(packages), [*map(_source_checksum, own)]]


def _source_checksum(path: Path) -> int | None:
    return zlib.crc32(path.read_bytes()) if path.is_file() else None

"""Saves a `LayeredModel` as transformers' safetensors files, with only one file's weights in memory at a time."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.utils.files import write_json

FILE_COUNT = 16
SMALLEST_FILE_BYTES, LARGEST_FILE_BYTES = 10**8, 4 * 10**9
"""A model is divided into about `FILE_COUNT` files, within these sizes. A file always has whole layers."""


def save_in_shards(merged: LayeredModel, dtype: torch.dtype, folder: Path) -> None:
    """Write what `save_pretrained` would write for the model in `dtype`. This uses the model up.

    transformers saves each part, and so gives the weights the names and the layout of the original files.
    """
    model: PreTrainedModel = merged.model
    total_bytes = model.num_parameters() * dtype.itemsize
    file_bytes = min(max(total_bytes // FILE_COUNT, SMALLEST_FILE_BYTES), LARGEST_FILE_BYTES)
    with TemporaryDirectory(dir=folder) as scratch:
        files = []
        for number, weights in enumerate(_parts(merged, dtype, file_bytes)):
            part = Path(scratch, str(number))
            model.save_pretrained(part, state_dict=weights, max_shard_size=2 * total_bytes + LARGEST_FILE_BYTES)
            weights.clear()
            files.append((part / SAFE_WEIGHTS_NAME).rename(part.with_suffix(".safetensors")))
        for other in part.iterdir():  # the configs, and a model's own code
            other.rename(folder / other.name)
        _move_in(files, folder, model.num_parameters())
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = dtype
    model.config.save_pretrained(folder)


def _parts(merged: LayeredModel, dtype: torch.dtype, file_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Yield the model's state dict in parts of about `file_bytes`. What is outside the layers comes first."""
    layers = set(merged.layers)
    prefixes = {module: f"{name}." for name, module in merged.model.named_modules() if module in layers}
    state = merged.model.state_dict(keep_vars=True)
    part = _taken({name: state[name] for name in state if not name.startswith(tuple(prefixes.values()))}, dtype)
    for layer, prefix in prefixes.items():
        if sum(tensor.nbytes for tensor in part.values()) >= file_bytes:
            yield part
            part = {}
        with merged.reading(layer):
            part |= _taken(layer.state_dict(prefix=prefix, keep_vars=True), dtype)
    yield part


def _taken(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the tensors with the parameters in `dtype`, which are left empty. Tied weights stay one tensor."""
    values: dict[Tensor, Tensor] = {}
    for tensor in tensors.values():
        if isinstance(tensor, nn.Parameter) and tensor not in values:
            values[tensor] = tensor.data.to(dtype)
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)
    return {name: values.get(tensor, tensor) for name, tensor in tensors.items()}


def _move_in(files: list[Path], folder: Path, parameter_count: int) -> None:
    """Move the files into the folder under transformers' names, and write the index if there are several."""
    if len(files) == 1:
        files[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    file_of: dict[str, str] = {}
    metadata = {"total_parameters": parameter_count, "total_size": sum(path.stat().st_size for path in files)}
    for number, path in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(path, "pt") as file:
            file_of |= dict.fromkeys(file.keys(), name)
        path.rename(folder / name)
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": metadata, "weight_map": file_of})

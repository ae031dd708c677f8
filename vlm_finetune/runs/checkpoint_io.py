"""Writes and reads checkpoints as safetensors and JSON, with no pickle. The format is the same for every strategy.

A checkpoint is a folder. Rank 0 writes the tensors that are not sharded, and each rank writes its own shards.
`checkpoint.json` has all other values, and a checksum of each file.
"""

import json
import math
import os
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import CheckpointIO
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import PARTIAL_SUFFIX, partial_folder, publish_folder
from vlm_finetune.utils.ownership import remove_own_files
from vlm_finetune.utils.ranks import AgreedFailure, AgreedUserError, first_problem, gather

FORMAT_VERSION = 1
STATE_KEY = "vlm_finetune"
MANIFEST = "checkpoint.json"
_TENSOR_KEY = "$tensor"
_TYPE_KEY = "$type"
_EXACT_PARTS = ("optimizer_states", STATE_KEY)
"""The parts of a checkpoint that a user's optimizer or objective fills. Their values come back with the same types."""
_OUR_FILES = (MANIFEST, "rank-*.safetensors", ".tmp*")  # safetensors writes through a temporary file


class DamagedCheckpoint(Exception):
    """Raised when a file of a checkpoint is missing, cannot be read, or has changed since it was written."""


@dataclass(frozen=True)
class Shard:
    """This rank's part of a tensor: consecutive elements of the flattened tensor, from `start` on."""

    values: Tensor
    start: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: DTensor) -> "Shard":
        """Return this rank's shard of a tensor that FSDP2 has split.

        FSDP2 splits the first axis into equal chunks, of which the last ones may be short or empty.
        """
        rows = math.ceil(len(tensor) / tensor.device_mesh.size()) * tensor.device_mesh.get_local_rank()
        start = min(rows, len(tensor)) * math.prod(tensor.shape[1:])
        return cls(tensor.to_local().reshape(-1), start, tuple(tensor.shape))


@dataclass(frozen=True)
class StoredTensor:
    """Represents a tensor that was saved in shards. Each rank reads only what it needs."""

    key: str
    shape: tuple[int, ...]
    pieces: list[tuple[Path, int, int]]
    """Each file that contains a shard, with that shard's start and stop in the flattened tensor."""

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return the elements from `start` to `stop` of the flattened tensor."""
        stop = math.prod(self.shape) if stop is None else stop
        parts = []
        for path, first, last in self.pieces:
            with safe_open(path, "pt") as file:
                low, high = (min(max(bound, first), last) - first for bound in (start, stop))
                parts.append(file.get_tensor(self.key)[low:high].clone())
        return torch.cat(parts)


def whole(saved: Tensor | StoredTensor) -> Tensor:
    """Return a saved tensor in one piece, whether or not it was saved in shards."""
    return saved if isinstance(saved, Tensor) else saved.read().view(saved.shape)


class AdapterCheckpointIO(CheckpointIO):
    """Writes, reads and removes checkpoint folders. A folder gets its name only when all its files are on disk.

    Call `save_checkpoint` on every rank.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write a checkpoint folder, which gets its name only when it is complete. Call this on every rank."""
        path, rank = Path(path), dist.get_rank() if dist.is_initialized() else 0
        partial, tensors = partial_folder(path), dict[str, Tensor | Shard]()
        tagged = {key: _tag_types(value, key) if key in _EXACT_PARTS else value for key, value in checkpoint.items()}
        state = _without_tensors(tagged, "", tensors)
        if problem := first_problem(_refusal_to_replace(path) if rank == 0 else None):
            raise AgreedUserError(problem)
        try:
            with _failing_on_all_ranks(path):
                if rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir(parents=True)
            with _failing_on_all_ranks(path):
                written = _write_tensors(partial / f"rank-{rank:05}.safetensors", tensors, rank)
            files = {name: entry for entries in gather(written) for name, entry in entries.items()}
            with _failing_on_all_ranks(path):
                if rank == 0:
                    _write_manifest(partial / MANIFEST, {"files": files, "state": state})
                    publish_folder(partial, path)
        finally:
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Read a checkpoint folder. A tensor that was saved in shards comes as a `StoredTensor`, not yet read."""
        manifest, tensors = read_manifest(Path(path)), dict[str, Any]()
        for name, entry in sorted(manifest["files"].items()):
            with safe_open(Path(path) / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118  A safetensors file cannot be iterated.
                    if shard := entry["shards"].get(key):
                        stored = tensors.setdefault(key, StoredTensor(key, tuple(shard["shape"]), []))
                        stored.pieces.append((Path(path) / name, shard["start"], shard["stop"]))
                    else:
                        tensors[key] = file.get_tensor(key)
        state = _with_tensors(manifest["state"], tensors)
        return {key: _restore_types(value) if key in _EXACT_PARTS else value for key, value in state.items()}

    def remove_checkpoint(self, path: Any) -> None:
        doomed = partial_folder(Path(path))  # renamed first, so that half a checkpoint never has a checkpoint's name
        remove_partial_checkpoint(doomed)
        if Path(path).exists():
            remove_partial_checkpoint(Path(path).rename(doomed))


def remove_partial_checkpoint(partial: Path) -> None:
    """Remove the hidden folder of a checkpoint that is being written or removed. A user's files go to `NAME.kept`."""
    name = partial.name.removeprefix(".").removesuffix(PARTIAL_SUFFIX)
    remove_own_files(partial, _OUR_FILES, keep_as=partial.with_name(f"{name}.kept"))


def _refusal_to_replace(path: Path) -> str | None:
    """Return an error message if `path` is anything but absent, an empty folder or an earlier checkpoint."""
    if not os.path.lexists(path):
        return None
    if path.is_dir() and not path.is_symlink():
        ours = {file for pattern in _OUR_FILES for file in path.glob(pattern)}
        if set(path.iterdir()) <= ours:
            return None
    return f"{path} exists, and is not just an earlier checkpoint. Move it away, or save under another name."


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the content of a checkpoint's `checkpoint.json`, or raise `DamagedCheckpoint`."""
    try:
        manifest = dict(json.loads((path / MANIFEST).read_text(encoding="utf-8")))
        version, checksum = manifest["format_version"], manifest.pop("checksum")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer release. Upgrade vlm-finetune.")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read") from error
    if checksum != _json_checksum(manifest):
        raise DamagedCheckpoint(f"{MANIFEST} has changed")
    return manifest


def verify_checkpoint(path: Path) -> None:
    """Raise `DamagedCheckpoint` unless every file is as it was written."""
    for name, entry in read_manifest(path)["files"].items():
        if not (path / name).is_file() or _file_checksum(path / name) != entry["checksum"]:
            raise DamagedCheckpoint(f"{name} is missing or has changed")


@contextmanager
def _failing_on_all_ranks(path: Path) -> Iterator[None]:
    """Raise on every rank if a write in the block fails on any rank."""
    problem = None
    try:
        yield
    except (OSError, SafetensorError) as error:
        problem = first_line(error)
    if problem := first_problem(problem):
        raise AgreedFailure(
            f"Cannot write the checkpoint {path}: {problem}. Earlier checkpoints are intact: free some space, "
            "then continue with --resume."
        )


def _write_tensors(path: Path, tensors: dict[str, Tensor | Shard], rank: int) -> dict[str, Any]:
    """Write this rank's file, and return its entry for the manifest. A rank with nothing to write has no file."""
    shards = {key: shard for key, shard in tensors.items() if isinstance(shard, Shard)}
    unsharded = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, Tensor) and rank == 0}
    if not shards and not unsharded:
        return {}
    values = unsharded | {key: shard.values for key, shard in shards.items()}
    save_file({key: value.detach().to("cpu", copy=True).contiguous() for key, value in values.items()}, path)
    _flush(path)
    spans = {
        key: {"start": shard.start, "stop": shard.start + shard.values.numel(), "shape": list(shard.shape)}
        for key, shard in shards.items()
    }
    return {path.name: {"checksum": _file_checksum(path), "shards": spans}}


def _write_manifest(path: Path, content: dict[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, **content}
    path.write_text(json.dumps({**manifest, "checksum": _json_checksum(manifest)}), encoding="utf-8")
    _flush(path)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _json_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _without_tensors(value: Any, key: str, tensors: dict[str, Tensor | Shard]) -> Any:
    """Return `value` as plain JSON. Each tensor is moved into `tensors`, and replaced by its key there."""
    if isinstance(value, Tensor | Shard):
        tensors[key] = Shard.of(value) if isinstance(value, DTensor) else value
        return {_TENSOR_KEY: key}
    if isinstance(value, dict):
        return {str(name): _without_tensors(item, f"{key}/{name}".lstrip("/"), tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_tensors(item, f"{key}/{number}", tensors) for number, item in enumerate(value)]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _with_tensors(value: Any, tensors: dict[str, Any]) -> Any:
    """Put the tensors back into what `_without_tensors` returned."""
    if isinstance(value, dict):
        if _TENSOR_KEY in value:
            return tensors[value[_TENSOR_KEY]]
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    return [_with_tensors(item, tensors) for item in value] if isinstance(value, list) else value


def _tag_types(value: Any, key: str) -> Any:
    """Replace each value that JSON would change, such as a tuple, by a dict that names its type.

    Raises a `UserError` for an object that only pickle could store. `key` says where `value` is, for that message.
    """
    if isinstance(value, np.ndarray | np.generic):
        kind = "array" if isinstance(value, np.ndarray) else "numpy_scalar"
        return {_TYPE_KEY: kind, "value": torch.from_numpy(np.array(value))}
    if value is None or isinstance(value, str | int | float | Tensor | Shard):
        return value
    if isinstance(value, list):
        return [_tag_types(item, key) for item in value]
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {name: _tag_types(item, f"{key}/{name}") for name, item in value.items()}
    if isinstance(value, dict):
        return {_TYPE_KEY: "dict", "value": [_tag_types(list(item), key) for item in value.items()]}
    if isinstance(value, deque):
        return {_TYPE_KEY: "deque", "value": [_tag_types(list(value), key), value.maxlen]}
    if isinstance(value, tuple | set):
        return {_TYPE_KEY: "set" if isinstance(value, set) else "tuple", "value": _tag_types(list(value), key)}
    if isinstance(value, torch.dtype):
        return {_TYPE_KEY: "dtype", "value": str(value).removeprefix("torch.")}
    raise UserError(
        f"A checkpoint cannot store the {type(value).__name__} at {key}, because it uses no pickle. "
        "Let state_dict() return tensors, arrays, numbers, strings and containers of these."
    )


_RESTORERS: dict[str, Callable[[Any], Any]] = {
    "array": Tensor.numpy,
    "numpy_scalar": lambda tensor: tensor.numpy()[()],
    "dict": dict,
    "deque": lambda arguments: deque(*arguments),
    "set": set,
    "tuple": tuple,
    "dtype": lambda name: getattr(torch, name),
}


def _restore_types(value: Any) -> Any:
    """Return the value that `_tag_types` was given."""
    if isinstance(value, list):
        return [_restore_types(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TYPE_KEY in value:
        return _RESTORERS[value[_TYPE_KEY]](_restore_types(value["value"]))
    return {name: _restore_types(item) for name, item in value.items()}

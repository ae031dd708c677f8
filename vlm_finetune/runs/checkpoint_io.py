"""The checkpoint format: safetensors and JSON, the same for every strategy, with no pickle.

A checkpoint is a folder. Rank 0 writes the tensors that it holds whole, and each rank its own shards.
"""

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
_OUR_FILES = (MANIFEST, "rank-*.safetensors", ".tmp*")  # safetensors writes through a temporary file


class DamagedCheckpoint(Exception):
    pass


@dataclass(frozen=True)
class Shard:
    """This rank's run of a tensor's flattened elements."""

    values: Tensor
    start: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: DTensor) -> "Shard":
        """FSDP2 splits the first axis into equal chunks, of which the last ones may be short or empty."""
        rows = math.ceil(len(tensor) / tensor.device_mesh.size()) * tensor.device_mesh.get_local_rank()
        start = min(rows, len(tensor)) * math.prod(tensor.shape[1:])
        return cls(tensor.to_local().reshape(-1), start, tuple(tensor.shape))


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that was saved in shards. Each rank reads only what it needs."""

    key: str
    shape: tuple[int, ...]
    pieces: list[tuple[Path, int, int]]
    """Each file that holds some of it, with the start and the stop of those elements."""

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        stop = math.prod(self.shape) if stop is None else stop
        parts = []
        for path, first, last in self.pieces:
            with safe_open(path, "pt") as file:
                low, high = (min(max(bound, first), last) - first for bound in (start, stop))
                parts.append(file.get_tensor(self.key)[low:high].clone())
        return torch.cat(parts)


def whole(saved: Tensor | StoredTensor) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.read().view(saved.shape)


class AdapterCheckpointIO(CheckpointIO):
    """Call `save_checkpoint` on every rank. The folder gets its name only when all of it is on disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path, rank = Path(path), dist.get_rank() if dist.is_initialized() else 0
        partial, tensors = partial_folder(path), dict[str, Tensor | Shard]()
        state = _without_tensors(checkpoint, "", tensors)
        if problem := first_problem(_refusal_to_replace(path) if rank == 0 else None):
            raise AgreedUserError(problem)
        try:
            with _agreeing(path):
                if rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
                    partial.mkdir(parents=True)
            with _agreeing(path):
                entry = _write_tensors(partial / f"rank-{rank:05}.safetensors", tensors, rank)
            files = {name: facts for entries in gather(entry) for name, facts in entries.items()}
            with _agreeing(path):
                if rank == 0:
                    _write_manifest(partial / MANIFEST, {"files": files, "state": state})
                    publish_folder(partial, path)
        finally:
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        manifest, tensors = read_manifest(Path(path)), dict[str, Any]()
        for name, facts in sorted(manifest["files"].items()):
            with safe_open(Path(path) / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118  It is no mapping.
                    if shard := facts["shards"].get(key):
                        stored = tensors.setdefault(key, StoredTensor(key, tuple(shard["shape"]), []))
                        stored.pieces.append((Path(path) / name, shard["start"], shard["stop"]))
                    else:
                        tensors[key] = file.get_tensor(key)
        return dict(_with_tensors(manifest["state"], tensors))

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
    for name, facts in read_manifest(path)["files"].items():
        if not (path / name).is_file() or _file_checksum(path / name) != facts["checksum"]:
            raise DamagedCheckpoint(f"{name} is missing or has changed")


@contextmanager
def _agreeing(path: Path) -> Iterator[None]:
    """A write that fails on one rank fails on all."""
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
    shards = {key: shard for key, shard in tensors.items() if isinstance(shard, Shard)}
    own = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, Tensor) and rank == 0}
    if not shards and not own:
        return {}
    values = own | {key: shard.values for key, shard in shards.items()}
    save_file({key: value.detach().to("cpu", copy=True).contiguous() for key, value in values.items()}, path)
    _flush(path)
    places = {
        key: {"start": shard.start, "stop": shard.start + shard.values.numel(), "shape": list(shard.shape)}
        for key, shard in shards.items()
    }
    return {path.name: {"checksum": _file_checksum(path), "shards": places}}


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
    """`value` as JSON. Its tensors move to `tensors`, and leave their keys behind."""
    if isinstance(value, Tensor | Shard):
        tensors[key] = Shard.of(value) if isinstance(value, DTensor) else value
        return {_TENSOR_KEY: key}
    if isinstance(value, dict):
        return {str(name): _without_tensors(item, f"{key}/{name}".lstrip("/"), tensors) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_tensors(item, f"{key}/{number}", tensors) for number, item in enumerate(value)]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _with_tensors(value: Any, tensors: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        if _TENSOR_KEY in value:
            return tensors[value[_TENSOR_KEY]]
        return {name: _with_tensors(item, tensors) for name, item in value.items()}
    return [_with_tensors(item, tensors) for item in value] if isinstance(value, list) else value

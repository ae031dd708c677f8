"""Writes files and folders so that a kill cannot leave them half done, and makes the keys of caches."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from vlm_finetune.utils.errors import UserError, first_line

PARTIAL_SUFFIX = ".partial"


def read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file of a run's or a model's folder. Raise a `UserError` if the file is damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Copy the folder again.") from error


def cache_root(cache_dir: str | None) -> Path:
    """Return the cache folder: --cache-dir, or else our folder in the user's cache."""
    return Path(cache_dir).expanduser() if cache_dir else user_cache_path("vlm_finetune")


def fingerprint(*parts: Any) -> str:
    """Return a hash of the values, as 32 hexadecimal digits. It is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file under a temporary name and then rename it, so that no reader ever sees only a part of it."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def seed_of(*values: Any) -> int:
    """Return a seed for a random generator that depends only on the values."""
    return int(fingerprint(*values)[:15], 16)


def write_json(path: Path, value: Any) -> None:
    """Write `value` as indented JSON, atomically."""
    write_atomically(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def partial_folder(path: Path) -> Path:
    """Return the hidden folder beside `path` in which its content is written until it is complete."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def publish_folder(partial: Path, path: Path) -> None:
    """Rename a finished folder to `path`, and then delete the folder that had this name.

    The caller must know that `path` is ours. For a folder that a user names, see `ownership.writing_folder`.
    """
    replaced = path.with_name(f".{path.name}.replaced{PARTIAL_SUFFIX}")
    shutil.rmtree(replaced, ignore_errors=True)
    if path.exists():
        path.rename(replaced)
    partial.rename(path)
    shutil.rmtree(replaced, ignore_errors=True)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes the cache entry `path` if the block succeeds. The caller must lock it."""
    partial = partial_folder(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish_folder(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def free_disk_bytes(folder: Path) -> int:
    """Return the free space of the disk on which this folder is, or will be once it is created."""
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free

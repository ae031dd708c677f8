"""Writes into places where users keep their own files. We replace or remove only what we can tell that we wrote.

We recognise a single file, such as a report, by its content. A folder of files, such as an adapter, carries a hidden
list of the files that we wrote there, each with its digest. Every other file in that folder belongs to the user.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import PARTIAL_SUFFIX, read_object, write_json
from vlm_finetune.utils.terminal import warn

FILE_LIST = ".vlm_finetune.json"
MODEL_CARD = "README.md"
_STAGING = f".vlm_finetune{PARTIAL_SUFFIX}"
_PAGE_MARK = b'<meta name="generator" content="vlm-finetune">'

ContentTest = Callable[[bytes], bool]
"""Says whether a file with this content is one that we wrote."""
FileList = dict[str, list[str]]
"""For each file that we wrote, by its path in the folder: the digests that it may have if nobody has edited it."""


def json_with(*keys: str) -> ContentTest:
    """Return a test that recognises a JSON object with all of these keys."""

    def has_keys(content: bytes) -> bool:
        try:
            document = json.loads(content)
        except ValueError:
            return False
        return isinstance(document, dict) and all(key in document for key in keys)

    return has_keys


def page_titled(title_start: str) -> ContentTest:
    """Return a test that recognises our HTML pages whose title starts with these words."""
    return lambda content: _PAGE_MARK in content and f"<title>{title_start}".encode() in content


def may_replace(path: Path, is_ours: ContentTest) -> bool:
    """Return whether nothing is lost by writing to `path`: it is absent, empty, or a file that we wrote."""
    if path.is_symlink():
        return False  # we never make links
    try:
        if not path.is_file():
            return not path.exists()
        content = path.read_bytes()
    except OSError:
        return False
    return not content or is_ours(content)


def claim_file(path: Path, is_ours: ContentTest, kind: str, flag: str = "--output") -> Path:
    """Check that an output file can be written without loss, create its folder, and return the path.

    Call this before the long part of a command. The error calls the output a `kind`, and advises another `flag`.
    """
    if not may_replace(path, is_ours):
        raise UserError(f"{path} exists, and is not an earlier {kind}. Choose another {flag}.")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write to the folder {path.parent}. Choose another {flag}.")
    return path


def claim_json(path: Path, keys: Collection[str], kind: str) -> Path:
    """Claim an --output that is a JSON file. An earlier one, which may be replaced, has all of `keys`."""
    if path.suffix.lower() != ".json":
        raise UserError(f"--output {path} must end in .json.")
    return claim_file(path, json_with(*keys), kind)


@contextmanager
def writing_folder(folder: Path, must_be_empty: bool = False, flag: str = "folder") -> Iterator[Path]:
    """Yield an empty staging folder, and move its files into `folder` if the block succeeds.

    Files from an earlier call are replaced, and the user's own files stay. If one of those has the name of a new file,
    nothing is written. A second writer is refused. The errors advise another `flag`.
    """
    if (folder.exists() or folder.is_symlink()) and not folder.is_dir():
        raise UserError(f"{folder} exists and is not an empty folder. Choose a new {flag}.")
    folder = folder.resolve()
    with _staging_folder(folder, flag) as staged:
        if must_be_empty and folder.is_dir() and any(path.name != _STAGING for path in folder.iterdir()):
            raise UserError(f"{folder} exists and is not an empty folder. Choose a new {flag}.")
        yield staged
        _publish(staged, folder)


def own_files(folder: Path) -> list[str]:
    """Return the relative paths of the files that `writing_folder` put into `folder`, and that nobody has edited."""
    return sorted(name for name, digests in _read_file_list(folder).items() if _has_digest(folder / name, digests))


def write_file_list(folder: Path, files: FileList) -> None:
    """Record which files in `folder` are ours."""
    write_json(folder / FILE_LIST, {"format_version": 1, "files": files})


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_below(folder: Path) -> list[str]:
    """Return the relative paths of all files in `folder` and its subfolders."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def remove_own_files(folder: Path, patterns: Iterable[str], keep_as: Path) -> None:
    """Remove a folder in which our files match `patterns`. If the user has added files, it is renamed to `keep_as`."""
    if not folder.is_dir():
        return
    for pattern in patterns:
        for path in folder.glob(pattern):
            path.unlink()
    if any(folder.iterdir()):
        folder.rename(unused_name(keep_as))
    else:
        folder.rmdir()


def unused_name(path: Path) -> Path:
    """Return `path`, or if that is taken, the first free one of `path-2`, `path-3` and so on."""
    names = (path if number == 1 else path.with_name(f"{path.name}-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def acquire_lock(lock_file: Path, folder: Path, flag: str, busy_message: str) -> FileLock:
    """Take the lock that keeps other writers out of `folder`, and return it for the caller to release.

    Raises:
        UserError: With `busy_message` if another process has the lock, or advising another `flag` if it cannot be made.
    """
    lock = FileLock(lock_file, blocking=False)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(busy_message) from error
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another {flag}.") from error
    return lock


@contextmanager
def _staging_folder(folder: Path, flag: str) -> Iterator[Path]:
    """Lock `folder` against other writers, and yield an empty folder on the same file system."""
    # A folder that exists may be a mount point, so we stage inside it. A new one appears whole, by one rename.
    workspace = folder / _STAGING if folder.is_dir() else folder.with_name(f".{folder.name}{_STAGING}")
    staged, lock_file = workspace / "files", workspace / "lock"
    lock = acquire_lock(lock_file, folder, flag, f"Another command is writing to {folder}. Choose a new {flag}.")
    try:
        shutil.rmtree(staged, ignore_errors=True)  # left by a writer that was killed
        staged.mkdir(parents=True)
        yield staged
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            workspace.rmdir()


def _publish(staged: Path, folder: Path) -> None:
    """Move the staged files into `folder`, in place of those that we wrote there before."""
    new = {name: [file_digest(staged / name)] for name in files_below(staged)}
    write_file_list(staged, new)
    for name in new:
        # safetensors lets only the owner read its files, and a server is often another user.
        shutil.copymode(staged / FILE_LIST, staged / name)
    if not folder.exists():
        staged.rename(folder)
        return

    old = _read_file_list(folder)
    present = [name for name in old | new if os.path.lexists(folder / name)]
    changed = [name for name in present if not _has_digest(folder / name, old.get(name, []) + new.get(name, []))]
    taken = [name for name in changed if name not in old and name != MODEL_CARD]
    if taken:
        raise UserError(
            f"{folder} already has a file {taken[0]} that vlm-finetune did not write. "
            "Nothing was changed. Choose a new folder."
        )
    # The user's own model card stays in place, since no program needs ours.
    to_move = [name for name in new if not (name == MODEL_CARD and name in changed)]
    final = {name: new[name] if name in to_move else old[name] for name in new if name in to_move or name in old}

    # Until all files have moved, the list has both versions, so that a kill leaves nothing that looks like an edit.
    write_file_list(folder, {name: old.get(name, []) + final.get(name, []) for name in old | final})
    for name in sorted(to_move, key=lambda name: name.endswith("config.json")):  # loaders look for the config first
        if name in changed:
            backup = (folder / name).rename(unused_name(folder / f"{name}.edited"))
            warn(f"{folder / name} may have been edited, so the earlier file is kept as {backup.name}.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    for name in present:
        if name not in new and name not in changed:
            (folder / name).unlink()
    write_file_list(folder, final)


def _has_digest(path: Path, digests: list[str]) -> bool:
    return path.is_file() and file_digest(path) in digests


def _read_file_list(folder: Path) -> FileList:
    """Read the list of our files. A folder may come from a stranger, so paths that lead out of it are left out."""
    if not (folder / FILE_LIST).is_file():
        return {}
    files = read_object(folder / FILE_LIST).get("files", {})
    root = folder.resolve()
    return {name: digests for name, digests in files.items() if (root / name).parent.resolve().is_relative_to(root)}

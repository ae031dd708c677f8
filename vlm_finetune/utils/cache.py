"""One cap over all in the cache folder that can be made again: vision features, indexes and copied images."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from vlm_finetune.utils.files import fingerprint, partial_folder, write_atomically

DEFAULT_CAP_BYTES = 20 * 10**9
INDEXES, COPIES, FEATURES = "index", "copies", "features"
FEATURES_SUFFIX = ".features"
# --cache-dir may be a folder with a features/ or an index/ of the user's own. So an entry is ours only if it has
# exactly the name that we would give it, and a folder only if our hold file lies beside it. A kill leaves ".partial".
_DIGEST = "[0-9a-f]{32}"
_OUR_FEATURES = re.compile(rf"{_DIGEST}/[^./]+\.features(\.{_DIGEST}\.partial)?")
_OUR_FOLDER = re.compile(rf"\.?{_DIGEST}(-{_DIGEST})?((\.replaced)?\.partial)?")
_LOCK_FILE, _USAGE_FILE = ".vlm_finetune.lock", ".vlm_finetune.bytes"
_EVICTED_SHARE = 0.05  # freed at a time, so that the cache is not listed for every image

_copies_in_use: dict[Path, "CacheLease"] = {}


class CacheLease:
    """No process evicts the folder while this object lives. The system lets go for a process that was killed."""

    def __init__(self, folder: Path) -> None:
        self._file: int | None = None
        with suppress(OSError):  # where that cannot be written or locked, nothing can be evicted either
            folder.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(_hold_file(folder), os.O_RDONLY | os.O_CREAT, 0o666)
            _lock(self._file, is_shared=True)
            mark_used(_hold_file(folder))

    def __del__(self) -> None:
        if self._file is not None:
            os.close(self._file)


@contextmanager
def copies_folder(cache: Path, dataset: str) -> Iterator[Path]:
    """For a dataset's embedded images. Rows name them by path and go anywhere, so it is held until the process ends."""
    hold = CacheLease(folder := cache.absolute() / COPIES / fingerprint(dataset))
    try:
        yield folder
    finally:
        if folder.exists():
            _copies_in_use[folder] = hold


def cap_in_bytes(gigabytes: float | None) -> int | None:
    return None if gigabytes is None else int(gigabytes * 10**9)


def mark_used(path: Path) -> None:
    now = time.time_ns()  # the file system's own clock is coarser, and may lag behind `CacheQuota`'s
    with suppress(OSError):
        os.utime(path, ns=(now, now))


class _Entry(NamedTuple):
    path: Path
    size: int
    used_ns: int
    is_folder: bool


class CacheQuota:
    """Counts the features in `root`, and the indexes and copies in `cache`. All processes share the count."""

    def __init__(self, root: Path, cache: Path | None, cap_bytes: int | None = None) -> None:
        self._root, self._cache = root, cache
        root.mkdir(parents=True, exist_ok=True)
        with self.lock():
            used = self.record(sum(entry.size for entry in self._entries()))
            self._opened_ns = time.time_ns()
        # What is stored counts as free, or each run would find a smaller cap than the one before.
        half_the_disk = (shutil.disk_usage(root).free + used) // 2
        self.cap_bytes = min(DEFAULT_CAP_BYTES, half_the_disk) if cap_bytes is None else cap_bytes

    def lock(self) -> FileLock:
        """For `make_room` and `record`."""
        return FileLock(self._root / _LOCK_FILE)

    def make_room(self, wanted: int = 0, last: Path | None = None) -> int:
        """Evicts what was not used since this began, the oldest first and `last` last. Returns the bytes in use."""
        used = int((self._root / _USAGE_FILE).read_text())
        if used + wanted <= self.cap_bytes or wanted > self.cap_bytes:
            return used
        entries, target = list(self._entries()), self.cap_bytes * (1 - _EVICTED_SHARE) - wanted
        used = sum(entry.size for entry in entries)
        for entry in sorted(entries, key=lambda entry: (entry.path.parent == last, entry.used_ns)):
            if used > target and entry.used_ns < self._opened_ns and _evicted(entry):
                used -= entry.size
        return self.record(used)

    def record(self, used: int) -> int:
        write_atomically(self._root / _USAGE_FILE, str(used).encode())
        return used

    def _entries(self) -> Iterator[_Entry]:
        for path in self._root.glob(f"*/*{FEATURES_SUFFIX}*"):
            if _OUR_FEATURES.fullmatch(f"{path.parent.name}/{path.name}"):
                status = path.stat()
                yield _Entry(path, status.st_size, status.st_mtime_ns, False)
        cache = self._cache
        for folder in (*cache.glob(f"{INDEXES}/*"), *cache.glob(f"{COPIES}/*")) if cache else ():
            if _OUR_FOLDER.fullmatch(folder.name) and folder.is_dir() and _hold_file(folder).exists():
                with suppress(FileNotFoundError):  # an index that is being built has just got its name
                    size = sum(map(_size, os.scandir(folder)))
                    yield _Entry(folder, size, _hold_file(folder).stat().st_mtime_ns, True)


def trim(cache: Path, gigabytes: float | None) -> None:
    """After an index or copies have been added."""
    with suppress(OSError), (budget := CacheQuota(cache / FEATURES, cache, cap_in_bytes(gigabytes))).lock():
        budget.make_room()


def _size(file: os.DirEntry[str]) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _hold_file(folder: Path) -> Path:
    """Also that of the folder while it is built or replaced. It stays, since to delete a lock's file is a race."""
    return folder.with_name(folder.name.lstrip(".").partition(".")[0] + ".hold")


def _lock(file: int, is_shared: bool) -> None:
    """Only a shared one is waited for."""
    if sys.platform == "win32":
        raise OSError("Windows has no shared locks.")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _evicted(entry: _Entry) -> bool:
    with suppress(OSError), ExitStack() as stack:
        if not entry.is_folder:
            entry.path.unlink()
            return True
        _lock(stack.enter_context(_hold_file(entry.path).open("a")).fileno(), is_shared=False)
        # Renamed first, so that a kill leaves no index that lacks some of its files.
        shutil.rmtree(gone := partial_folder(entry.path), ignore_errors=True)
        shutil.rmtree(entry.path.rename(gone))
        return True
    return False

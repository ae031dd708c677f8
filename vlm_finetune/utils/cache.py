"""Keeps the cache under one size limit. The limit covers vision features, indexes of rows, and copied images."""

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
# exactly the name that we would give it, and a folder only if our lease file lies beside it. A kill leaves ".partial".
_DIGEST = "[0-9a-f]{32}"
_OUR_FEATURES = re.compile(rf"{_DIGEST}/[^./]+\.features(\.{_DIGEST}\.partial)?")
_OUR_FOLDER = re.compile(rf"\.?{_DIGEST}(-{_DIGEST})?((\.replaced)?\.partial)?")
_LOCK_FILE, _USAGE_FILE = ".vlm_finetune.lock", ".vlm_finetune.bytes"
_EVICTED_SHARE = 0.05  # freed at a time, so that the cache is not listed for every image
_NEGLIGIBLE_SHARE = 0.05

_copies_in_use: dict[Path, "CacheLease"] = {}


class CacheLease:
    """Represents a shared lock on a folder in the cache. No process evicts the folder while this object exists.

    If the process is killed, the operating system releases the lock.
    """

    def __init__(self, folder: Path) -> None:
        self._file: int | None = None
        with suppress(OSError):  # if the file cannot be written or locked, nothing can be evicted either
            folder.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(_lease_file(folder), os.O_RDONLY | os.O_CREAT, 0o666)
            _lock(self._file, is_shared=True)
            mark_used(_lease_file(folder))

    def __del__(self) -> None:
        if self._file is not None:
            os.close(self._file)


@contextmanager
def copies_folder(cache: Path, dataset: str) -> Iterator[Path]:
    """Yield the folder for copies of the images that are embedded in a dataset.

    Rows refer to these copies by path, and may be used at any later time. So the lease lasts until the process ends.
    """
    folder = cache.absolute() / COPIES / fingerprint(dataset)
    lease = CacheLease(folder)
    try:
        yield folder
    finally:
        if folder.exists():
            _copies_in_use[folder] = lease


def cap_in_bytes(gigabytes: float | None) -> int | None:
    return None if gigabytes is None else int(gigabytes * 10**9)


def is_worth_filling(cap_bytes: float, wanted_bytes: float) -> bool:
    """Return whether a cache has room for enough of a run's features to repay the time and the disk that they take."""
    return cap_bytes >= _NEGLIGIBLE_SHARE * wanted_bytes


def mark_used(path: Path) -> None:
    """Set a file's modification time to now. Eviction takes that as the time when the file was last used."""
    now = time.time_ns()  # the file system's own clock is coarser, and may lag behind `CacheQuota`'s
    with suppress(OSError):
        os.utime(path, ns=(now, now))


class _Entry(NamedTuple):
    """Represents one thing that can be evicted: a file of features, or the folder of an index or of copied images."""

    path: Path
    size: int
    used_ns: int
    is_folder: bool


class CacheQuota:
    """Counts the bytes in the cache, and evicts old entries to stay under the limit. All processes share the count.

    Args:
        root: The folder with the vision features.
        cache: The cache folder, whose indexes and copied images count too.
        cap_bytes: The limit. By default it is 20 GB or half the free disk, whichever is less.
    """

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
        """Return the lock that a caller must acquire around `make_room` and `record`."""
        return FileLock(self._root / _LOCK_FILE)

    def make_room(self, wanted: int = 0, last: Path | None = None) -> int:
        """Evict entries until `wanted` more bytes fit, and return the number of bytes that are then in use.

        The least recently used entries go first, and the features in the folder `last` go last. An entry that has been
        used since this object was made is never evicted.
        """
        used = int((self._root / _USAGE_FILE).read_text())
        if used + wanted <= self.cap_bytes or wanted > self.cap_bytes:
            return used
        entries, target = list(self._entries()), self.cap_bytes * (1 - _EVICTED_SHARE) - wanted
        used = sum(entry.size for entry in entries)
        for entry in sorted(entries, key=lambda entry: (entry.path.parent == last, entry.used_ns)):
            if used > target and entry.used_ns < self._opened_ns and _evict(entry):
                used -= entry.size
        return self.record(used)

    def record(self, used: int) -> int:
        """Store the number of bytes in use, for all processes to read, and return it."""
        write_atomically(self._root / _USAGE_FILE, str(used).encode())
        return used

    def _entries(self) -> Iterator[_Entry]:
        """Yield the entries of the cache that we have written. A user's own files in it are left out."""
        for path in self._root.glob(f"*/*{FEATURES_SUFFIX}*"):
            if _OUR_FEATURES.fullmatch(f"{path.parent.name}/{path.name}"):
                status = path.stat()
                yield _Entry(path, status.st_size, status.st_mtime_ns, False)
        cache = self._cache
        for folder in (*cache.glob(f"{INDEXES}/*"), *cache.glob(f"{COPIES}/*")) if cache else ():
            if _OUR_FOLDER.fullmatch(folder.name) and folder.is_dir() and _lease_file(folder).exists():
                with suppress(FileNotFoundError):  # an index that is being built has just got its name
                    size = sum(map(_size, os.scandir(folder)))
                    yield _Entry(folder, size, _lease_file(folder).stat().st_mtime_ns, True)


def trim(cache: Path, gigabytes: float | None) -> None:
    """Bring the cache back under its limit. Call this after an index or copied images have been added."""
    with suppress(OSError):
        quota = CacheQuota(cache / FEATURES, cache, cap_in_bytes(gigabytes))
        with quota.lock():
            quota.make_room()


def _size(file: os.DirEntry[str]) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _lease_file(folder: Path) -> Path:
    """Return the file that a lease on `folder` locks. It is the same file while the folder is built or replaced.

    The file is never deleted, since deleting it would race with a process that is about to lock it.
    """
    return folder.with_name(folder.name.lstrip(".").partition(".")[0] + ".hold")


def _lock(file: int, is_shared: bool) -> None:
    """Lock an open file. Wait for a shared lock, but raise `OSError` if an exclusive one is not free at once."""
    if sys.platform == "win32":
        raise OSError("Windows has no shared locks.")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _evict(entry: _Entry) -> bool:
    """Delete an entry, and return whether that was possible. A folder on which a process has a lease is kept."""
    with suppress(OSError), ExitStack() as stack:
        if not entry.is_folder:
            entry.path.unlink()
            return True
        _lock(stack.enter_context(_lease_file(entry.path).open("a")).fileno(), is_shared=False)
        # Renamed first, so that a kill leaves no index that lacks some of its files.
        gone = partial_folder(entry.path)
        shutil.rmtree(gone, ignore_errors=True)
        shutil.rmtree(entry.path.rename(gone))
        return True
    return False

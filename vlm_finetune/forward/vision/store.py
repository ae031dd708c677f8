"""Vision features on disk, one file an image, shared by processes and runs."""

import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load, save

from vlm_finetune.files import write_atomically
from vlm_finetune.models.families import Features

DEFAULT_CAP_BYTES = 20 * 10**9
_CHECKSUM_BYTES = 4
_EVICTED_SHARE = 0.05  # freed at a time, so that the store is not listed for every image


class FeatureStore:
    """Entries are named by image content, in a folder named by all else that shapes them."""

    def __init__(self, root: Path, fingerprint: str, cap_bytes: int | None = None) -> None:
        self.root, self.folder = root, root / fingerprint
        self.folder.mkdir(parents=True, exist_ok=True)
        self.is_full = False
        with self._lock():
            used = self._recount()
            self._opened_ns = time.time_ns()
        # What is stored counts as free, or each run would find a smaller cap than the one before.
        half_the_disk = (shutil.disk_usage(root).free + used) // 2
        self.cap_bytes = min(DEFAULT_CAP_BYTES, half_the_disk) if cap_bytes is None else cap_bytes

    def get(self, digest: str) -> Features | None:
        """None for an entry that is missing or damaged, which `put` then replaces."""
        path = self._path(digest)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        body = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != self._checksum(digest, body):
            return None
        self._mark_used(path)
        return load(body)

    def put(self, digest: str, features: Features) -> None:
        """Stores nothing once the cap or the disk is full."""
        if self.is_full:
            return
        body = save({name: tensor.detach().cpu().contiguous() for name, tensor in features.items()})
        content, path = self._checksum(digest, body) + body, self._path(digest)
        try:
            with self._lock():
                growth = len(content) - (path.stat().st_size if path.exists() else 0)
                used = self._make_room(growth)
                self.is_full = used + growth > self.cap_bytes
                if not self.is_full:
                    self._record_use(used + growth)  # first, so that a kill can only overcount
                    write_atomically(path, content)
                    self._mark_used(path)
        except OSError:
            self.is_full = True

    def _make_room(self, wanted: int) -> int:
        """Evict entries that were not used since this run began: other models' first, then the oldest."""
        used = int((self.root / "bytes").read_text())
        if used + wanted <= self.cap_bytes or wanted > self.cap_bytes:
            return used
        target = self.cap_bytes * (1 - _EVICTED_SHARE) - wanted
        stale = [(path, status) for path, status in self._entries() if status.st_mtime_ns < self._opened_ns]
        for path, status in sorted(stale, key=lambda entry: (entry[0].parent == self.folder, entry[1].st_mtime_ns)):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= status.st_size
        return self._recount()

    def _entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        return ((path, path.stat()) for path in self.root.glob("*/*"))

    def _recount(self) -> int:
        used = sum(status.st_size for _, status in self._entries())
        self._record_use(used)
        return used

    def _record_use(self, used: int) -> None:
        write_atomically(self.root / "bytes", str(used).encode())

    def _lock(self) -> FileLock:
        return FileLock(self.root / "lock")

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}.features"

    def _checksum(self, digest: str, body: bytes) -> bytes:
        return zlib.crc32(body, zlib.crc32(f"{self.folder.name}/{digest}".encode())).to_bytes(_CHECKSUM_BYTES)

    @staticmethod
    def _mark_used(path: Path) -> None:
        now = time.time_ns()  # the file system's own clock is coarser, and may lag behind `_opened_ns`
        with suppress(OSError):
            os.utime(path, ns=(now, now))

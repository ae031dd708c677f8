"""Vision features on disk, one file an image, shared by processes and runs."""

import zlib
from pathlib import Path

from safetensors.torch import load, save

from vlm_finetune.models.families import Features
from vlm_finetune.utils.cache import FEATURES_SUFFIX, CacheQuota, mark_used
from vlm_finetune.utils.files import write_atomically

_CHECKSUM_BYTES = 4


class FeatureStore:
    """Entries are named by image content, in a folder named by all else that shapes them."""

    def __init__(self, root: Path, fingerprint: str, cap_bytes: int | None = None, cache: Path | None = None) -> None:
        """The indexes and the copied images in `cache` share the cap."""
        self.root, self.folder = root, root / fingerprint
        self.folder.mkdir(parents=True, exist_ok=True)
        self._budget = CacheQuota(root, cache, cap_bytes)
        self.cap_bytes, self.is_full = self._budget.cap_bytes, False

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
        mark_used(path)
        return load(body)

    def put(self, digest: str, features: Features) -> None:
        """Stores nothing once the cap or the disk is full."""
        if self.is_full:
            return
        body = save({name: tensor.detach().cpu().contiguous() for name, tensor in features.items()})
        content, path = self._checksum(digest, body) + body, self._path(digest)
        try:
            with self._budget.lock():
                growth = len(content) - (path.stat().st_size if path.exists() else 0)
                used = self._budget.make_room(growth, last=self.folder)
                self.is_full = used + growth > self.cap_bytes
                if not self.is_full:
                    self._budget.record(used + growth)  # first, so that a kill can only overcount
                    write_atomically(path, content)
                    mark_used(path)
        except OSError:
            self.is_full = True

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}{FEATURES_SUFFIX}"

    def _checksum(self, digest: str, body: bytes) -> bytes:
        return zlib.crc32(body, zlib.crc32(f"{self.folder.name}/{digest}".encode())).to_bytes(_CHECKSUM_BYTES)

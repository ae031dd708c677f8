"""Keeps image features on disk, in one file for each image. Processes and runs share the files."""

import zlib
from pathlib import Path

from safetensors.torch import load, save

from vlm_finetune.models.families import Features
from vlm_finetune.utils.cache import FEATURES_SUFFIX, CacheQuota, mark_used
from vlm_finetune.utils.files import write_atomically

_CHECKSUM_BYTES = 4


class FeatureStore:
    """Reads and writes the image features of one model.

    A file is named after the image's content, and its folder after the `fingerprint` of all else that decides the
    features. A file is a CRC-32 checksum followed by safetensors data.
    """

    def __init__(self, root: Path, fingerprint: str, cap_bytes: int | None = None, cache: Path | None = None) -> None:
        """Create the store's folder. The row indexes and the copied images under `cache` count towards the cap too."""
        self.root, self.folder = root, root / fingerprint
        self.folder.mkdir(parents=True, exist_ok=True)
        self._quota = CacheQuota(root, cache, cap_bytes)
        self.cap_bytes, self.is_full = self._quota.cap_bytes, False

    def get(self, digest: str) -> Features | None:
        """Return an image's features, or None if its file is missing or damaged. `put` replaces a damaged file."""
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
        """Write an image's features. Once the cap is reached or the disk is full, this does nothing.

        Features that have overflowed are not written, because later runs would read them instead of trying again.
        """
        if self.is_full:
            return
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in features.items()}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            return
        body = save(tensors)
        content, path = self._checksum(digest, body) + body, self._path(digest)
        try:
            with self._quota.lock():
                growth = len(content) - (path.stat().st_size if path.exists() else 0)
                used = self._quota.make_room(growth, last=self.folder)
                self.is_full = used + growth > self.cap_bytes
                if not self.is_full:
                    self._quota.record(used + growth)  # first, so that a kill can only overcount
                    write_atomically(path, content)
                    mark_used(path)
        except OSError:
            self.is_full = True

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}{FEATURES_SUFFIX}"

    def _checksum(self, digest: str, body: bytes) -> bytes:
        """Return the checksum of an entry. It covers the entry's name too, so a file that was moved fails it."""
        return zlib.crc32(body, zlib.crc32(f"{self.folder.name}/{digest}".encode())).to_bytes(_CHECKSUM_BYTES)

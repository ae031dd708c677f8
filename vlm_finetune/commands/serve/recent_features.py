"""The features of the images that a server was last asked about."""

from threading import RLock
from weakref import WeakValueDictionary

from torch import Tensor

from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.models.families import Features

CAP_BYTES = 2**30


class _Entry(dict[str, Tensor]):
    """Unlike a plain dictionary, it can have a weak reference."""


class RecentFeatures(FeatureStore):
    """In memory. The store on disk would keep what clients send, and once full it takes nothing new.

    Any thread may use it. Features that a waiting request still refers to are found even after they have made room.
    """

    def __init__(self, cap_bytes: int = CAP_BYTES) -> None:
        self.cap_bytes, self.is_full = cap_bytes, False
        self._recent: dict[str, _Entry] = {}
        self._alive = WeakValueDictionary[str, _Entry]()
        self._used = 0
        self._lock = RLock()

    def get(self, digest: str) -> Features | None:
        with self._lock:
            if digest in self._recent:
                self._recent[digest] = self._recent.pop(digest)
            return self._alive.get(digest)

    def put(self, digest: str, features: Features) -> None:
        with self._lock:
            if self.get(digest) is None:
                # Copied, since a view would keep its whole batch alive.
                copied = _Entry({name: tensor.detach().to("cpu", copy=True) for name, tensor in features.items()})
                self._recent[digest] = self._alive[digest] = copied
                self._used += _size(features)
            while self._used > self.cap_bytes:
                self._used -= _size(self._recent.pop(next(iter(self._recent))))


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())

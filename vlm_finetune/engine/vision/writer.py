"""Writes image features to the store from a thread, so that a step does not wait for the device or for the disk."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.models.families import Features
from vlm_finetune.utils.cache import is_worth_filling


class BackgroundWriter:
    """Writes the features of one training step. `image_count` is the number of images in the whole training data."""

    def __init__(self, store: FeatureStore, image_count: int) -> None:
        self._store, self._image_count = store, image_count
        self._thread = ThreadPoolExecutor(1, "features")
        self._writes: list[Future[None]] = []

    def put(self, digest: str, features: Features) -> None:
        """Begin to write an image's features, unless the store has room for too few of the images to matter."""
        size = sum(tensor.nbytes for tensor in features.values())
        if self._store.is_full or not is_worth_filling(self._store.cap_bytes, size * self._image_count):
            return
        # From a GPU, this copies into pinned memory without waiting. The events tell when the values have arrived.
        on_host = {name: tensor.detach().to("cpu", non_blocking=tensor.is_cuda) for name, tensor in features.items()}
        gpus = {tensor.device for tensor in features.values() if tensor.is_cuda}
        copies = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
        self._writes.append(self._thread.submit(self._write, digest, on_host, copies))

    def finish(self) -> None:
        """Wait for all writes, and end the thread. No thread is left when the loader forks its processes."""
        self._thread.shutdown()
        for write in self._writes:
            write.result()

    def _write(self, digest: str, features: Features, copies: list[torch.cuda.Event]) -> None:
        for copy in copies:
            copy.synchronize()
        self._store.put(digest, features)

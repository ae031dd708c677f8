"""Runs the vision tower, so that each distinct image is encoded only once."""

import hashlib
import time
from collections.abc import Collection, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import PIL
import torch
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.data.media.images import LOADER_VERSION
from vlm_finetune.data.row import origin_of
from vlm_finetune.engine.vision.split import encode_from_cut, encode_to_cut, encode_whole, stand_in_pixels
from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.engine.vision.writer import BackgroundWriter
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.families import Family, Features, Pixels
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.models.vision_cut import VisionCut
from vlm_finetune.utils.cache import FEATURES, cap_in_bytes
from vlm_finetune.utils.files import cache_root, fingerprint
from vlm_finetune.utils.ranks import to_device
from vlm_finetune.utils.terminal import warn

BATCH_PIXEL_VALUES = 2**25
"""The most pixel values that the tower takes in one batch."""


class ImageEncoder:
    """Provides the features of images, which are identified by the digest of their content.

    It looks first among the features of the current step, then in the feature store, and runs the tower only if both
    miss. `encoded` and `reused` count the images that went through the tower and those that came from the store.

    With a `cut`, all that is kept comes from before the cut, and the tail runs again in every pass. So nothing that is
    kept depends on the tuned weights, whether a step changes them, or the reference or the base model replaces them.
    """

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self._model, self._family = model, family
        self.store: FeatureStore | None = None
        self.cut: VisionCut | None = None
        self.encoded = self.reused = 0
        self.encoding_seconds = 0.0
        """The total time spent on encoding and storing images with the frozen part of the tower."""
        self._this_step: dict[str, Features] = {}
        self._worth_storing: Collection[str] | None = ()
        self._writer: BackgroundWriter | None = None

    @contextmanager
    def writing_in_background(self, image_count: int) -> Iterator[None]:
        """Let a thread write to the store inside the block. The training data has `image_count` images."""
        writer = self._writer = BackgroundWriter(self.store, image_count) if self.store else None
        try:
            yield
        finally:
            self._writer = None
            if writer:
                writer.finish()

    def begin_step(self, worth_storing: Collection[str] | None) -> None:
        """Forget the last step's features, and set which new images are written to the store.

        `worth_storing` has the digests of those images. None means every image.
        """
        self._this_step.clear()
        self._worth_storing = worth_storing

    def features(
        self, read_ahead: dict[str, Features], pixels: dict[str, Pixels], device: torch.device, in_batches: bool
    ) -> dict[str, Features]:
        """Return the features of a batch's images by digest, on `device`. Only a tail gives them gradients.

        `read_ahead` has the entries that the data loader found in the store, and `pixels` has the other images.
        """
        frozen = self.frozen_features(read_ahead, pixels, device, in_batches)
        if self.cut is None:
            return frozen
        stand_ins = {digest: stand_in_pixels(entry, device) for digest, entry in frozen.items()}
        features: dict[str, Features] = {}
        for digests, images in _calls(stand_ins, self._family, device, in_batches):
            entries = [frozen[digest] for digest in digests]
            encoded = encode_from_cut(self._model, self._family, self.cut, entries, images)
            features.update(zip(digests, encoded, strict=True))
        return features

    def frozen_features(
        self, read_ahead: dict[str, Features], pixels: dict[str, Pixels], device: torch.device, in_batches: bool
    ) -> dict[str, Features]:
        """Return what the frozen part of the vision side computes for a batch's images, by digest.

        Final features are on `device`. Those at a cut are many times larger, and so wait on the CPU for their pass.
        """
        wanted = [*read_ahead, *pixels]
        found, missing = {}, {}
        for digest in wanted:
            if digest in self._this_step:
                continue
            # The loader runs ahead, so an image that it missed may have been stored since.
            stored = read_ahead.get(digest) or (self.store.get(digest) if self.store else None)
            if stored:
                found[digest] = stored
            else:
                missing[digest] = pixels[digest]
        self.reused += len(found)
        started = time.perf_counter()
        with torch.no_grad():
            found |= self.encode(missing, device, in_batches, self.cut)
        for digest, features in found.items():
            is_worth_storing = self._worth_storing is None or origin_of(digest) in self._worth_storing
            if self.store and digest in missing and is_worth_storing:
                (self._writer or self.store).put(digest, features)
            self._this_step[digest] = {
                name: to_device(value, device) if value.is_floating_point() and not self.cut else value
                for name, value in features.items()
            }
        if missing:
            self.encoding_seconds += time.perf_counter() - started
        return {digest: self._this_step[digest] for digest in wanted}

    def encode(
        self, pixels: dict[str, Pixels], device: torch.device, in_batches: bool, cut: VisionCut | None = None
    ) -> dict[str, Features]:
        """Run the vision side on these images, to its end or to `cut`, and return their features by digest."""
        self.encoded += len(pixels)
        features: dict[str, Features] = {}
        model, family = self._model, self._family
        for digests, images in _calls(pixels, family, device, in_batches):
            encoded = encode_to_cut(model, family, cut, images) if cut else encode_whole(model, family, images)
            features.update(zip(digests, encoded, strict=True))
        return features


def _calls(
    pixels: dict[str, Pixels], family: Family, device: torch.device, in_batches: bool
) -> Iterator[tuple[list[str], list[Pixels]]]:
    """Yield the digests and the pixels, on `device`, for each call of the tower: one image, unless `in_batches`.

    The tensors that the family reads on the host stay there.
    """
    for digests in _batches(pixels) if in_batches else [[digest] for digest in pixels]:
        yield digests, [_moved(pixels[digest], device, family.host_inputs) for digest in digests]


def _moved(image: Pixels, device: torch.device, except_for: Collection[str]) -> Pixels:
    return {name: value if name in except_for else to_device(value, device) for name, value in image.items()}


def _batches(pixels: dict[str, Pixels]) -> list[list[str]]:
    """Group the images' digests into batches whose tensors can be concatenated, within `BATCH_PIXEL_VALUES`."""
    by_shape: dict[Hashable, list[list[str]]] = {}
    for digest, image in pixels.items():
        shapes = tuple(tensor.shape[1:] for tensor in image.values())
        batches = by_shape.setdefault(shapes, [[]])
        size = sum(pixels[member]["pixel_values"].numel() for member in [*batches[-1], digest]) if batches[-1] else 0
        if size > BATCH_PIXEL_VALUES:
            batches.append([])
        batches[-1].append(digest)
    return [batch for batches in by_shape.values() for batch in batches]


def open_store(
    model: PreTrainedModel, spec: ModelSpec, settings: Settings, dtype: torch.dtype, cut: VisionCut | None
) -> FeatureStore | None:
    """Return the store for this model's image features. Warn and return None if the cache cannot be written."""
    cache, cap = cache_root(settings.fast.cache_dir), cap_in_bytes(settings.fast.cache_gb)
    root = cache / FEATURES
    try:
        return FeatureStore(root, feature_fingerprint(model, spec, dtype, cut), cap, cache)
    except OSError as error:
        warn(f"Vision features are not stored: cannot write to {root} ({error.strerror}).")
        return None


def feature_fingerprint(
    model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype, cut: VisionCut | None = None
) -> str:
    """Return the key of a feature store: a digest of all that decides an image's features, except the image.

    The vision weights themselves are hashed, since a model's name or revision can stay the same while they change.
    Those after a cut are left out, so all adapters with the same cut share one store.
    """
    tail = cut.tail_parameters if cut else set()
    parameters = {name: value for name, value in vision_parameters(model).items() if value not in tail}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        weights = dict(zip(parameters, threads.map(tensor_digest, parameters.values()), strict=True))
    device = next(iter(parameters.values())).device.type
    libraries = [torch.__version__, PIL.__version__, LOADER_VERSION]
    config, stored_at = _without_dtypes(spec.config.to_diff_dict()), cut.stored if cut else ()
    return fingerprint(weights, config, spec.image_fingerprint(), dtype, device, libraries, *stored_at)


def _without_dtypes(config: Any) -> Any:
    """Return a config dict without its `dtype` entries.

    Saving a model writes them into its config, yet a fully tuned model with the same tower has the same features.
    """
    if not isinstance(config, dict):
        return config
    return {key: _without_dtypes(value) for key, value in config.items() if key != "dtype"}


def tensor_digest(tensor: torch.Tensor) -> str:
    """Return the SHA-256 of a tensor's bytes."""
    return hashlib.sha256(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data).hexdigest()

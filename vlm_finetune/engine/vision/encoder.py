"""Runs the vision tower, so that each distinct image is encoded only once."""

import hashlib
import time
from collections.abc import Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import PIL
import torch
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.data.media.images import LOADER_VERSION
from vlm_finetune.data.row import origin_of
from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.families import Family, Features, Pixels
from vlm_finetune.models.spec import ModelSpec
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
    """

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self._model, self._family = model, family
        self.store: FeatureStore | None = None
        self.encoded = self.reused = 0
        self.encoding_seconds = 0.0
        """The total time spent on encoding and storing images with a frozen tower."""
        self._this_step: dict[str, Features] = {}
        self._worth_storing: Collection[str] | None = ()

    def begin_step(self, worth_storing: Collection[str] | None) -> None:
        """Forget the last step's features, and set which new images are written to the store.

        `worth_storing` has the digests of those images. None means every image.
        """
        self._this_step.clear()
        self._worth_storing = worth_storing

    def frozen_features(
        self, read_ahead: dict[str, Features], pixels: dict[str, Pixels], device: torch.device, in_batches: bool
    ) -> dict[str, Features]:
        """Return the features of a batch's images by digest, on `device` and without gradients.

        `read_ahead` has the features that the data loader found in the store, and `pixels` has the other images.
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
            found |= self.encode(missing, device, in_batches)
        for digest, features in found.items():
            is_worth_storing = self._worth_storing is None or origin_of(digest) in self._worth_storing
            if self.store and digest in missing and is_worth_storing:
                self.store.put(digest, features)
            self._this_step[digest] = {
                name: to_device(value, device) if value.is_floating_point() else value
                for name, value in features.items()
            }
        if missing:
            self.encoding_seconds += time.perf_counter() - started
        return {digest: self._this_step[digest] for digest in wanted}

    def encode(self, pixels: dict[str, Pixels], device: torch.device, in_batches: bool) -> dict[str, Features]:
        """Run the tower on these images, one by one unless `in_batches`, and return their features by digest."""
        self.encoded += len(pixels)
        features: dict[str, Features] = {}
        for digests in _batches(pixels) if in_batches else [[digest] for digest in pixels]:
            images = [{name: to_device(value, device) for name, value in pixels[digest].items()} for digest in digests]
            if len(images) == 1:
                features[digests[0]] = self._family.encode_image(self._model, images[0])
            else:
                features.update(zip(digests, self._family.encode_images(self._model, images), strict=True))
        return features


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


def open_store(model: PreTrainedModel, spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> FeatureStore | None:
    """Return the store for this model's image features. Warn and return None if the cache cannot be written."""
    cache, cap = cache_root(settings.fast.cache_dir), cap_in_bytes(settings.fast.cache_gb)
    root = cache / FEATURES
    try:
        return FeatureStore(root, feature_fingerprint(model, spec, dtype), cap, cache)
    except OSError as error:
        warn(f"Vision features are not stored: cannot write to {root} ({error.strerror}).")
        return None


def feature_fingerprint(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> str:
    """Return the key of a feature store: a digest of all that decides an image's features, except the image.

    The vision weights themselves are hashed, since a model's name or revision can stay the same while they change.
    """
    parameters = vision_parameters(model)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        weights = dict(zip(parameters, threads.map(tensor_digest, parameters.values()), strict=True))
    device = next(iter(parameters.values())).device.type
    libraries = [torch.__version__, PIL.__version__, LOADER_VERSION]
    return fingerprint(
        weights, _without_dtypes(spec.config.to_diff_dict()), spec.image_fingerprint(), dtype, device, libraries
    )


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

"""Encodes each distinct image once."""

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


class ImageEncoder:
    """Looks in this step's features, then in the store, and runs the tower last."""

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self._model, self._family = model, family
        self.store: FeatureStore | None = None
        self.encoded = self.reused = 0
        self.encoding_seconds = 0.0
        """All time so far that went into encoding and storing the images of a frozen tower."""
        self._this_step: dict[str, Features] = {}
        self._worth_storing: Collection[str] | None = ()

    def begin_step(self, worth_storing: Collection[str] | None) -> None:
        """`worth_storing` holds digests. None stands for every image."""
        self._this_step.clear()
        self._worth_storing = worth_storing

    def frozen_features(
        self, read_ahead: dict[str, Features], pixels: dict[str, Pixels], device: torch.device, in_batches: bool
    ) -> dict[str, Features]:
        """By digest. Each image is in one of `read_ahead` and `pixels`."""
        wanted = [*read_ahead, *pixels]
        found, missing = {}, {}
        for digest in (digest for digest in wanted if digest not in self._this_step):
            # The loader runs ahead, so an image that it missed may have been stored since.
            if features := read_ahead.get(digest) or (self.store.get(digest) if self.store else None):
                found[digest] = features
            else:
                missing[digest] = pixels[digest]
        self.reused += len(found)
        started = time.perf_counter()
        with torch.no_grad():
            found |= self.encode(missing, device, in_batches)
        for digest, features in found.items():
            is_worth_it = self._worth_storing is None or origin_of(digest) in self._worth_storing
            if self.store and digest in missing and is_worth_it:
                self.store.put(digest, features)
            self._this_step[digest] = {
                name: to_device(value, device) if value.is_floating_point() else value
                for name, value in features.items()
            }
        if missing:
            self.encoding_seconds += time.perf_counter() - started
        return {digest: self._this_step[digest] for digest in wanted}

    def encode(self, pixels: dict[str, Pixels], device: torch.device, in_batches: bool) -> dict[str, Features]:
        self.encoded += len(pixels)
        features: dict[str, Features] = {}
        for digests in _batches(pixels) if in_batches else [[digest] for digest in pixels]:
            images = [{name: to_device(value, device) for name, value in pixels[each].items()} for each in digests]
            if len(images) == 1:
                features[digests[0]] = self._family.encode_image(self._model, images[0])
            else:
                features.update(zip(digests, self._family.encode_images(self._model, images), strict=True))
        return features


def _batches(pixels: dict[str, Pixels]) -> list[list[str]]:
    """The digests of images whose tensors can be joined, up to `BATCH_PIXEL_VALUES` at a time."""
    batches: dict[Hashable, list[list[str]]] = {}
    for digest, image in pixels.items():
        alike = batches.setdefault(tuple(tensor.shape[1:] for tensor in image.values()), [])
        if alike and sum(pixels[each]["pixel_values"].numel() for each in [*alike[-1], digest]) <= BATCH_PIXEL_VALUES:
            alike[-1].append(digest)
        else:
            alike.append([digest])
    return [batch for alike in batches.values() for batch in alike]


def open_store(model: PreTrainedModel, spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> FeatureStore | None:
    """The store of this model's features, or None where none can be kept."""
    cache, cap = cache_root(settings.fast.cache_dir), cap_in_bytes(settings.fast.cache_gb)
    root = cache / FEATURES
    try:
        return FeatureStore(root, feature_fingerprint(model, spec, dtype), cap, cache)
    except OSError as error:
        warn(f"Vision features are not stored: cannot write to {root} ({error.strerror}).")
        return None


def feature_fingerprint(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> str:
    """Taken from the weights themselves, since a name or a revision can stay while they change."""
    parameters = vision_parameters(model)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        weights = dict(zip(parameters, threads.map(tensor_digest, parameters.values()), strict=True))
    device = next(iter(parameters.values())).device.type
    libraries = [torch.__version__, PIL.__version__, LOADER_VERSION]
    return fingerprint(
        weights, _without_dtypes(spec.config.to_diff_dict()), spec.image_fingerprint(), dtype, device, libraries
    )


def _without_dtypes(config: Any) -> Any:
    """Saving a model writes them into its config, and a fully tuned one with the same tower has the same features."""
    if not isinstance(config, dict):
        return config
    return {key: _without_dtypes(value) for key, value in config.items() if key != "dtype"}


def tensor_digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data).hexdigest()

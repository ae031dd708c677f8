"""Encodes each distinct image once."""

import hashlib
from collections.abc import Collection

import PIL
import torch
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.data.images import LOADER_VERSION
from vlm_finetune.fast.store import FeatureStore
from vlm_finetune.files import cache_root, fingerprint
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.families import Family, Features, Pixels
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.terminal import warn


class ImageEncoder:
    """Looks in this step's features, then in the store, and runs the tower last."""

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self._model, self._family = model, family
        self.store: FeatureStore | None = None
        self.encoded = self.reused = 0
        self._this_step: dict[str, Features] = {}
        self._worth_storing: Collection[str] | None = ()

    def begin_step(self, worth_storing: Collection[str] | None) -> None:
        """`worth_storing` holds digests. None stands for every image."""
        self._this_step.clear()
        self._worth_storing = worth_storing

    def frozen_features(
        self, digest: str, read_ahead: Features | None, pixels: Pixels | None, device: torch.device
    ) -> Features:
        if digest not in self._this_step:
            # The loader runs ahead, so an image that it missed may have been stored since.
            features = read_ahead or (self.store.get(digest) if self.store else None)
            if features is None:
                assert pixels is not None, "the collator gives features or pixels"
                with torch.no_grad():
                    features = self.encode(pixels, device)
                if self.store and (self._worth_storing is None or digest in self._worth_storing):
                    self.store.put(digest, features)
            else:
                self.reused += 1
            self._this_step[digest] = {
                name: value.to(device) if value.is_floating_point() else value for name, value in features.items()
            }
        return self._this_step[digest]

    def encode(self, pixels: Pixels, device: torch.device) -> Features:
        self.encoded += 1
        return self._family.encode_image(self._model, {name: value.to(device) for name, value in pixels.items()})


def open_store(model: PreTrainedModel, spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> FeatureStore | None:
    """The store of this model's features, or None where none can be kept."""
    root, cap = cache_root(settings.fast.cache_dir) / "features", settings.fast.cache_gb
    try:
        return FeatureStore(root, feature_fingerprint(model, spec, dtype), None if cap is None else int(cap * 10**9))
    except OSError as error:
        warn(f"Vision features are not stored: cannot write to {root} ({error.strerror}).")
        return None


def feature_fingerprint(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype) -> str:
    """Taken from the weights themselves, since a name or a revision can stay while they change."""
    weights = hashlib.sha256()
    parameters = vision_parameters(model)
    for name, parameter in parameters.items():
        weights.update(name.encode())
        weights.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    device = next(iter(parameters.values())).device.type
    libraries = [torch.__version__, PIL.__version__, LOADER_VERSION]
    return fingerprint(
        weights.hexdigest(), spec.config.to_diff_dict(), spec.image_fingerprint(), dtype, device, libraries
    )

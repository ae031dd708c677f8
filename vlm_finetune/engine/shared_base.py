"""Lets several training runs in one process share the base model's weights and the start-up comparison."""

from contextlib import nullcontext

import torch
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.models.loading import CPU, load_training_base
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.files import fingerprint


class SharedBase:
    """Keeps the base model from one run to the next, and the fast paths that were checked on it.

    The runs must have the same model, precision and device. They may differ in what they train and in their images.
    """

    def __init__(self) -> None:
        self._model: PreTrainedModel | None = None
        self._loaded_for = ""
        self._paths: dict[str, FastPath] = {}

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def model(self, spec: ModelSpec, settings: Settings, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """Return the base model for `load_network`, and load it if that has not happened yet."""
        wanted = fingerprint(spec.commit, spec.family.config_changes(spec.processor, spec.config))
        if self._model is None or wanted != self._loaded_for:  # a few models have the image budget in their config
            self._model = None  # frees the earlier one first
            # With --full, each run trains a copy. The original then waits in host memory, and not on the GPU.
            with CPU if settings.model.full else nullcontext():
                self._model, self._loaded_for = load_training_base(spec, settings, dtype, device), wanted
        return self._model

    def checked_path(self, network: Network) -> FastPath | None:
        """Return the fast path that an earlier run has checked for the same trained weights and images, if any."""
        return self._paths.get(_kind_of(network))

    def remember_path(self, network: Network) -> None:
        """Keep the fast path that `speed_up` has just chosen for this network."""
        self._paths[_kind_of(network)] = network.path


def _kind_of(network: Network) -> str:
    trained = [name for name, parameter in network.base.named_parameters() if parameter.requires_grad]
    return fingerprint(trained, network.encoder.spec.image_fingerprint())

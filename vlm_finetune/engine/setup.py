"""Makes a `Network` ready for use: `load_network` loads it, and `speed_up` turns on its fast path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.fast_path import DECODING, STOCK, FastPath, candidate_parts, why_no_decoding
from vlm_finetune.engine.kernels.liger import Liger
from vlm_finetune.engine.kernels.shortcuts import candidate_shortcuts
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.probe import Agree, Trial, on_one_rank
from vlm_finetune.engine.self_check import TOLERANCES, verified
from vlm_finetune.engine.vision.encoder import open_store
from vlm_finetune.models.anatomy import connector_names, vision_parameters
from vlm_finetune.models.gathering import GatheredLayers
from vlm_finetune.models.loading import adapt_model, build_model, fill_model, outline_base, starting_spec, trains_vision
from vlm_finetune.models.lora import copied_modules, reads_base_weights
from vlm_finetune.models.unread import UnreadWeights, load_unread
from vlm_finetune.models.vision_cut import find_cut, is_in_adapter
from vlm_finetune.utils.files import fingerprint

Purpose = Literal["training", "scoring", "generation"]

INT8_TOLERANCE = 0.15
"""int8 needs a wider tolerance, since it rounds activations too and picks its outliers from the whole batch."""


@dataclass(frozen=True)
class NetworkBuilder:
    """Builds the network for a strategy, which decides whether the weights are read at once."""

    encoder: RowEncoder
    settings: Settings
    dtype: torch.dtype
    device: torch.device
    """Where the network will run, once it is moved or sharded."""
    base: PreTrainedModel | None = None
    """A model from `load_training_base`, which spares reading the files again."""

    @property
    def needs_all_weights(self) -> bool:
        """Return whether `unread` cannot be used: the weights are loaded already, or building computes on them."""
        model = self.settings.model
        merges_adapter = bool(model.full and model.init_from and not InitSource.find(model.init_from).is_full)
        return self.base is not None or merges_adapter or reads_base_weights(self.settings.lora.extra)

    def whole(self) -> Network:
        """Return the network with all of its weights."""
        return self._wrap(build_model(self.encoder.spec, self.settings, self.dtype, self.device, self.base))

    def unread(self) -> tuple[Network, UnreadWeights]:
        """Return the network with its large weights still in their files, and the object that reads them."""
        settings, spec = self.settings, starting_spec(self.encoder.spec, self.settings.model)
        copied = copied_modules(settings.lora.extra)
        if settings.model.trains_connector:
            copied += connector_names(outline_base(spec, settings.model))
        base, unread = load_unread(spec, settings.model, torch.float32 if settings.model.full else self.dtype, copied)
        return self._wrap(adapt_model(base, spec, settings, self.dtype)), unread

    def _wrap(self, model: nn.Module) -> Network:
        """Wrap the model in a `Network`, with all changes to its modules that must precede sharding."""
        network = Network(model, self.encoder, self.dtype, self.settings.model.attn_implementation)
        if self.settings.objective.needs_reference:
            _disable_base_dropout(model)
        if self.settings.model.use_liger:
            network.liger = Liger(network.base, self.encoder.spec.family, self.device)
        return network


Shard = Callable[[NetworkBuilder], Network]
"""Builds a network, and returns it with its weights split over the ranks."""


def load_network(
    encoder: RowEncoder,
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device,
    shard: Shard = NetworkBuilder.whole,
    base: PreTrainedModel | None = None,
) -> Network:
    """Load a network for training, in three steps: build, shard and fill. It has the stock forward pass.

    `models/loading.py` describes the steps. `shard` comes from the strategy.
    """
    network = shard(NetworkBuilder(encoder, settings, dtype, device, base))
    network.gathered = GatheredLayers(network, dtype.itemsize, settings.fast.keep_gathered)
    fill_model(network.model, settings)
    return network


def _disable_base_dropout(model: nn.Module) -> None:
    """Switch off all dropout except LoRA's, which the user asked for.

    The reference model runs without dropout, so the noise would count as a change of the trained model.
    """
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in path:
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)


def speed_up(
    network: Network,
    settings: Settings,
    purpose: Purpose,
    agree: Agree = on_one_rank,
    trial: Trial | None = None,
    answers: bool = True,
    checked: FastPath | None = None,
) -> None:
    """Turn on every optimization that gives the stock pass's results on this model, and open the feature store.

    `agree`, `trial` and `answers` are passed to `verified`, which makes the start-up comparison.

    `checked` is the `network.path` that an earlier call in this process has set, perhaps for another adapter on the
    same base model. It is reused if it was checked under the same conditions. Otherwise the comparison runs again.
    """
    spec = network.encoder.spec
    tolerance = INT8_TOLERANCE if getattr(network.base, "is_loaded_in_8bit", False) else TOLERANCES[network.dtype]
    wanted = wanted_path(network, settings, purpose)
    cut = network.images.cut = find_cut(network.base, settings) if "vision_cache" in wanted else None
    conditions = fingerprint(
        [spec.name, spec.commit, spec.image_fingerprint(), settings.model.quantisation_flag],
        [network.dtype, network.device.type, settings.model.use_liger, settings.model.attn_implementation],
        [wanted, answers, trial is not None, network.encoder.meets_clips, cut and list(cut.stored)],
    )
    if checked is None or checked.conditions != conditions:
        checked = replace(verified(network, wanted, tolerance, agree, trial, answers), conditions=conditions)
    network.path = checked
    if "vision_cache" in network.path and (cut or not adapts_vision(network.base)):
        network.images.store = open_store(network.base, spec, settings, network.dtype, cut)


def wanted_path(network: Network, settings: Settings, purpose: Purpose) -> FastPath:
    """Return the optimizations that the settings, the model and the device allow, before they are checked."""
    spec = network.encoder.spec
    path = candidate_parts(spec, settings, trains_vision(network.base) and not find_cut(network.base, settings))
    reason = why_no_decoding(network.base) if path.decodes else None
    if reason:
        path = path.dropping(DECODING, reason)
    if purpose != "training":
        settings = replace(settings, fast=replace(settings.fast, compile=False))  # it would not repay its time
    return replace(path, shortcuts=candidate_shortcuts(network.base, spec.family, settings, network.dtype))


def use_fused_lora(network: Network, settings: Settings) -> None:
    """Take the stock forward pass, but add the adapter as training did, so that 16 bits do not round it away.

    This is for a single question, where the start-up comparison would take longer than the answer. `fused_lora` can
    do without it, since it replaces only PEFT's own layers and depends on no code of the model.
    """
    if network.dtype != torch.float32 and wanted_path(network, settings, "generation").takes("fused_lora"):
        network.path = replace(STOCK, shortcuts=("fused_lora",))


def adapts_vision(model: nn.Module) -> bool:
    """Return whether an adapter changes the vision tower or the connector.

    An image's final features cannot be stored then, because they depend on whether the adapter is on or off.
    """
    return any(map(is_in_adapter, vision_parameters(model)))

"""The one place where a model becomes a network, and gets its fast path."""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from vlm_finetune.config import Settings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.fast_path import DECODING, STOCK, FastPath, candidate_parts, why_no_decoding
from vlm_finetune.engine.kernels.liger import Liger
from vlm_finetune.engine.kernels.shortcuts import candidate_shortcuts
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.self_check.probe import Agree, Trial
from vlm_finetune.engine.self_check.verdicts import remembered
from vlm_finetune.engine.self_check.verify import TOLERANCES, verified
from vlm_finetune.engine.vision.encoder import open_store
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.loading import load_trainable_model, trains_vision
from vlm_finetune.utils.files import cache_root

Purpose = Literal["training", "scoring", "generation"]

INT8_TOLERANCE = 0.15
"""int8 rounds activations too, and picks its outliers from the whole batch."""


def load_network(encoder: RowEncoder, settings: Settings, dtype: torch.dtype, device: torch.device) -> Network:
    """Ready to train, with the stock forward pass. `device` is where it will run, once it is moved or sharded."""
    model = load_trainable_model(encoder.spec, settings, dtype, device)
    network = Network(model, encoder, dtype, settings.model.attn_implementation)
    if settings.objective.needs_reference:
        _without_own_dropout(model)
    if settings.model.use_liger:
        network.liger = Liger(network.base, encoder.spec.family, device)
    return network


def _without_own_dropout(model: nn.Module) -> None:
    """The reference has none, so its noise would count as a change of the model. `lora.dropout` was asked for."""
    for path, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in path:
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)


def wanted_path(network: Network, settings: Settings, purpose: Purpose) -> FastPath:
    spec = network.encoder.spec
    path = candidate_parts(spec, settings.fast, trains_vision(network.base))
    if path.decodes and (reason := why_no_decoding(network.base)):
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


def speed_up(
    network: Network,
    settings: Settings,
    purpose: Purpose,
    agree: Agree = lambda own: own,
    trial: Trial | None = None,
    answers: bool = True,
    afresh: bool = False,
) -> None:
    """Turn on all that equals the stock pass on this model. `agree`, `trial` and `answers` are those of `verified`."""
    tolerance = INT8_TOLERANCE if getattr(network.base, "is_loaded_in_8bit", False) else TOLERANCES[network.dtype]
    wanted = wanted_path(network, settings, purpose)
    compare = partial(verified, network, wanted, tolerance, agree, trial, answers)
    asked = purpose, answers, tolerance, trial is None, settings.model, settings.trainer.strategy
    folder = cache_root(settings.fast.cache_dir) / "verdicts"
    network.path = compare() if afresh else remembered(folder, network, wanted, asked, agree, compare)
    if "vision_cache" in network.path and not adapts_vision(network.base):
        network.images.store = open_store(network.base, network.encoder.spec, settings, network.dtype)


def adapts_vision(model: nn.Module) -> bool:
    """Then the weights alone do not say what an image's features are: the adapter may be on or off."""
    return any(mark in name for name in vision_parameters(model) for mark in (".lora_", ".modules_to_save."))

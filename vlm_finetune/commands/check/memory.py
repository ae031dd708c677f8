"""Estimates the peak memory of one device from the model's shapes. docs/benchmarks.md states the error."""

from dataclasses import replace

import torch
from torch import nn

from vlm_finetune.commands.check.shapes import Shapes, count_parameters
from vlm_finetune.commands.check.workload import Pass, heaviest_passes
from vlm_finetune.config import Settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import FastPath, candidate_parts
from vlm_finetune.engine.head import CHUNK_LOGITS
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.footprint import image_only_parameters, replicated_parameters, scale_bytes, weight_bytes
from vlm_finetune.models.precision import compute_dtype

RUNTIME_BYTES = {"cpu": 10**9, "mps": 10**9, "cuda": 10**9}
"""The fixed overhead: Python and the libraries on a CPU, or the CUDA context and its work space on a GPU."""

_FP32 = 4
_KEPT_BY_FUSED_LAYERS = 0.49
"""What `fused_layers` keeps for the backward pass, as a share of what the stock layers keep (measured)."""


def estimate_memory(
    data: FinetuneDataModule, shapes: Shapes, device: str, least: bool = False, settings: Settings | None = None
) -> dict[str, int]:
    """Return the bytes that one device needs, by what they are used for, and their `total`.

    A run on a GPU makes its passes smaller and checkpoints layers if they do not fit. With `least`, the estimate is for
    a run that does both as far as it may. `settings` replace the data module's, and must give the same rows.
    """
    settings, spec = settings or data.settings, data.encoder.spec
    if least and chooses_checkpointing(settings, device):
        settings = replace(settings, model=replace(settings.model, gradient_checkpointing=True))
    itemsize = compute_dtype(settings.model.precision, device, spec.config).itemsize
    path = candidate_parts(spec, settings, shapes.trains_whole_tower)
    limits = data.pass_limits(device, "packing" in path, "shared_prefix" in path)
    may_lower_budget = settings.data.rehearse is not False and not (
        settings.data.mbs or settings.data.micro_batch_tokens
    )
    if least and device == "cuda" and may_lower_budget:
        limits = replace(limits, tokens=1)
    passes = heaviest_passes(data, shapes, path, limits)
    weights, state = state_bytes(settings, shapes, itemsize)
    parts = {
        "weights": weights + _working_copies(settings, shapes, itemsize),
        "gradients_and_optimizer": state,
        "activations": max(_activations(work, shapes, path, itemsize, settings) for work in passes),
        "runtime": RUNTIME_BYTES[device],
    }
    rounded = {name: round(size) for name, size in parts.items()}
    return {"total": sum(rounded.values()), **rounded}


def chooses_checkpointing(settings: Settings, device: str) -> bool:
    """Return whether the run will measure how many layers it has to checkpoint."""
    return device == "cuda" and settings.model.gradient_checkpointing is None and settings.data.rehearse is not False


def state_bytes(settings: Settings, shapes: Shapes, itemsize: int) -> tuple[float, float]:
    """Return the bytes that stay on one device: those of the weights, and those of gradients and optimizer state."""
    sharded, ranks = _sharded(settings, shapes), settings.trainer.world_size
    sizes = weight_bytes(shapes.base, settings.model, itemsize)
    here = {weight: size / ranks if weight in sharded else size for weight, size in sizes.items()}
    untied_head = (count_parameters(shapes.outline)[0] - sum(map(torch.numel, sizes))) * itemsize
    trained = sum(size for weight, size in here.items() if weight.requires_grad) / _FP32
    weights = sum(here.values()) + untied_head + scale_bytes(shapes.base, settings.model)
    return weights, trained * (_FP32 + optimizer_bytes(settings.optimizer.name))


def _sharded(settings: Settings, shapes: Shapes) -> set[nn.Parameter]:
    """Return the parameters that the strategy divides among the ranks."""
    base, trainer = shapes.base, settings.trainer
    if not trainer.shards or trainer.world_size == 1:
        return set()
    if trainer.strategy == "deepspeed":
        whole = {weight for weight in image_only_parameters(base, shapes.family) if not weight.requires_grad}
    else:
        whole = replicated_parameters(base, shapes.family, settings.model.full)
    return set(base.parameters()) - whole


def _working_copies(settings: Settings, shapes: Shapes, itemsize: int) -> float:
    """Return the bytes of the copies of weights that a pass makes: gathered ones, and trained ones in 16 bits."""
    sharded, sizes = _sharded(settings, shapes), weight_bytes(shapes.base, settings.model, itemsize)

    def gathered(weights: set[nn.Parameter]) -> float:  # a trained weight has its gradient beside it
        return sum(
            2 * weight.numel() * itemsize if weight.requires_grad else sizes[weight] for weight in weights & sharded
        )

    layers = [set(layer.parameters()) for layer in language_layers(shapes.base)]
    # A pass gathers what is outside the layers, the layer that runs, and the next one.
    whole = gathered(sharded.difference(*layers)) + 2 * max(map(gathered, layers), default=0)
    # Autocast rounds each trained weight, and the backward pass keeps the copy.
    rounded = sum(weight.numel() for weight in set(sizes) - sharded if weight.requires_grad) * itemsize
    kept_share = 0 if itemsize == _FP32 else 1 / shapes.language.layers if settings.model.gradient_checkpointing else 1
    return whole + rounded * kept_share


def optimizer_bytes(name: str) -> int:
    """Return the bytes of optimizer state for one trained weight."""
    moments = 2 if "adam" in name else 0 if name in ("sgd", "adafactor") else 1
    return moments * (1 if name.endswith("8bit") else _FP32)


def _saved_per_value(settings: Settings, itemsize: int) -> float:
    """Return the bytes that are kept for the backward pass for each activation that `Stack.values` counts.

    The factors are measured: see docs/benchmarks.md.
    """
    if settings.model.full:
        return itemsize * (1.2 if itemsize == _FP32 else 1.5)
    dropout = 0.9 if settings.lora.dropout else 0
    return itemsize * ((1.15 if itemsize == _FP32 else 1.35) + dropout)


def _activations(work: Pass, shapes: Shapes, path: FastPath, itemsize: int, settings: Settings) -> float:
    """Return the peak bytes of the activations and the logits in one forward and backward pass."""
    language, vision, saved = shapes.language, shapes.vision, _saved_per_value(settings, itemsize)
    per_token, per_patch = language.values / language.layers, vision.values / vision.layers
    token_bytes, patch_bytes = language.values * saved, vision.values * saved
    takes_shortcuts = settings.fast.shortcuts and not settings.fast.compile and settings.trainer.strategy != "deepspeed"
    if shapes.has_fused_layers and takes_shortcuts and "packing" in path:
        token_bytes *= _KEPT_BY_FUSED_LAYERS
    attending_layers = min(shapes.image_only_layers, 1 if settings.model.gradient_checkpointing else language.layers)
    attended_bytes = work.tail_patches * attending_layers * 2 * shapes.width * saved  # an image's keys and values
    if settings.model.gradient_checkpointing:  # It keeps one layer's values, and every layer's input.
        input_itemsize = _FP32 if settings.model.full else itemsize
        token_bytes = per_token * saved + language.layers * shapes.width * input_itemsize
        patch_bytes = per_patch * saved + vision.values / 18 * input_itemsize  # An input is 1/18 of a layer's values.
    if "sparse_logits" in path:
        logits = min(work.labels * shapes.vocabulary, CHUNK_LOGITS) * 3 * _FP32
    else:
        logits = (work.tokens * itemsize + work.labels * 3 * _FP32) * shapes.vocabulary
    language_bytes = work.tokens * (token_bytes + per_token * itemsize) + attended_bytes + logits
    # The frozen part of the tower frees its activations before the language model starts.
    frozen_bytes = work.patches * per_patch * itemsize
    return max(frozen_bytes, language_bytes + work.tail_patches * patch_bytes * shapes.backward_share)

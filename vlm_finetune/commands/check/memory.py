"""Estimates the peak memory of one device from the model's shapes. docs/benchmarks.md states the error."""

from dataclasses import replace

from vlm_finetune.commands.check.shapes import Shapes, count_parameters
from vlm_finetune.commands.check.workload import Pass, heaviest_passes
from vlm_finetune.config import Settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import FastPath, candidate_parts
from vlm_finetune.engine.head import CHUNK_LOGITS
from vlm_finetune.models.precision import compute_dtype

RUNTIME_BYTES = {"cpu": 10**9, "mps": 10**9, "cuda": 10**9}
"""The fixed overhead: Python and the libraries on a CPU, or the CUDA context and its work space on a GPU."""

_FP32 = 4


def estimate_memory(data: FinetuneDataModule, shapes: Shapes, device: str, least: bool = False) -> dict[str, int]:
    """Return the bytes that one device needs, by what they are used for, and their `total`.

    A run on a GPU makes its passes smaller if they do not fit. With `least`, the estimate is for the smallest passes
    that the run would use.
    """
    settings, spec = data.settings, data.encoder.spec
    itemsize = compute_dtype(settings.model.precision, device, spec.config).itemsize
    path = candidate_parts(spec, settings, shapes.trains_whole_tower)
    limits = data.pass_limits(device, "packing" in path, "shared_prefix" in path)
    may_lower_budget = settings.data.rehearse is not False and not (
        settings.data.mbs or settings.data.micro_batch_tokens
    )
    if least and device == "cuda" and may_lower_budget:
        limits = replace(limits, tokens=1)
    passes = heaviest_passes(data, shapes, path, limits)
    weights, trainable = _weight_bytes(settings, shapes, itemsize)
    parts = {
        "weights": weights,
        "gradients_and_optimizer": trainable * (_FP32 + _optimizer_bytes(settings.optimizer.name)),
        "activations": max(_activations(work, shapes, path, itemsize, settings) for work in passes),
        "runtime": RUNTIME_BYTES[device],
    }
    rounded = {name: round(size) for name, size in parts.items()}
    return {"total": sum(rounded.values()), **rounded}


def _weight_bytes(settings: Settings, shapes: Shapes, itemsize: int) -> tuple[float, float]:
    """Return the bytes of the weights and their copies on one device, and how many weights that device trains."""
    model, trainer, language = settings.model, settings.trainer, shapes.language
    total, trainable = count_parameters(shapes.outline)
    body_itemsize = _quantised_bytes(settings) if model.quantisation_flag else itemsize
    frozen = (total - trainable) * itemsize + language.weights * (body_itemsize - itemsize)
    # Autocast rounds each trained weight, and the backward pass keeps the copy.
    copies: float = trainable * itemsize if itemsize < _FP32 else 0
    if model.gradient_checkpointing:
        copies /= language.layers
    if not trainer.shards or trainer.world_size == 1:
        return frozen + trainable * _FP32 + copies, trainable
    trained_here = trainable / trainer.world_size if model.full or trainer.strategy == "deepspeed" else trainable
    tower = 0 if model.full and shapes.trains_whole_tower else shapes.vision.weights
    # A pass gathers the embeddings, the head and two layers whole. Trained ones have their gradients beside them.
    root = total - language.weights - tower - (0 if model.full else trainable)
    gathered = root * itemsize + 2 * language.weights / language.layers * body_itemsize
    frozen = tower * itemsize + (frozen - tower * itemsize) / trainer.world_size
    return frozen + trained_here * _FP32 + (2 * gathered if model.full else gathered + copies), trained_here


def _quantised_bytes(settings: Settings) -> float:
    """Return the bytes of one quantised weight, including its share of the scales."""
    if settings.model.use_8bit:
        return 1
    return 0.5 + (1 if settings.model.nested_quant else _FP32) / 64  # Each block of 64 weights has a scale.


def _optimizer_bytes(name: str) -> int:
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
    if settings.model.gradient_checkpointing:  # It keeps one layer's values, and every layer's input.
        input_itemsize = _FP32 if settings.model.full else itemsize
        token_bytes = per_token * saved + language.layers * shapes.width * input_itemsize
        patch_bytes = per_patch * saved + vision.values / 18 * input_itemsize  # An input is 1/18 of a layer's values.
    if "sparse_logits" in path:
        logits = min(work.labels * shapes.vocabulary, CHUNK_LOGITS) * 3 * _FP32
    else:
        logits = (work.tokens * itemsize + work.labels * 3 * _FP32) * shapes.vocabulary
    language_bytes = work.tokens * (token_bytes + per_token * itemsize) + logits
    # The frozen part of the tower frees its activations before the language model starts.
    frozen_bytes = work.patches * per_patch * itemsize
    return max(frozen_bytes, language_bytes + work.tail_patches * patch_bytes * shapes.backward_share)

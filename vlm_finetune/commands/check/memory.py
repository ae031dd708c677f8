"""An estimate of one device's peak memory. docs/benchmarks.md states its error."""

from dataclasses import replace

from vlm_finetune.commands.check.shapes import Shapes, count_parameters
from vlm_finetune.commands.check.workload import Pass, heaviest_passes
from vlm_finetune.config import Settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import FastPath, candidate_parts
from vlm_finetune.engine.head import CHUNK_LOGITS
from vlm_finetune.models.precision import compute_dtype

RUNTIME_BYTES = {"cpu": 10**9, "mps": 10**9, "cuda": 10**9}
"""Python and the libraries on a CPU; the context and its work space on a GPU."""

_FP32 = 4


def estimate_memory(data: FinetuneDataModule, shapes: Shapes, device: str, least: bool = False) -> dict[str, int]:
    """Bytes, by what they hold: where there is room, or at the `least` to which the run would lower its budget."""
    settings, spec = data.settings, data.encoder.spec
    itemsize = compute_dtype(settings.model.precision, device, spec.config).itemsize
    path = candidate_parts(spec, settings, shapes.trains_vision)
    limits = data.pass_limits(device, "packing" in path, "shared_prefix" in path)
    is_open = settings.data.rehearse is not False and not (settings.data.mbs or settings.data.micro_batch_tokens)
    if least and device == "cuda" and is_open:
        limits = replace(limits, tokens=1)
    passes = heaviest_passes(data, shapes, path, limits)
    weights, trainable = _held(settings, shapes, itemsize)
    parts = {
        "weights": weights,
        "gradients_and_optimizer": trainable * (_FP32 + _optimizer_bytes(settings.optimizer.name)),
        "activations": max(_activations(each, shapes, path, itemsize, settings) for each in passes),
        "runtime": RUNTIME_BYTES[device],
    }
    rounded = {name: round(size) for name, size in parts.items()}
    return {"total": sum(rounded.values()), **rounded}


def _held(settings: Settings, shapes: Shapes, itemsize: int) -> tuple[float, float]:
    """The bytes of the weights on one device, with their copies, and how many of those weights it trains."""
    model, trainer, language = settings.model, settings.trainer, shapes.language
    total, trainable = count_parameters(shapes.outline)
    body_itemsize = _quantised_bytes(settings) if model.quantisation_flag else itemsize
    frozen = (total - trainable) * itemsize + language.weights * (body_itemsize - itemsize)
    # Autocast rounds each trained weight, and the backward pass keeps the copy.
    copies = trainable * itemsize * (itemsize < _FP32) / (language.layers if model.gradient_checkpointing else 1)
    if not trainer.shards or trainer.world_size == 1:
        return frozen + trainable * _FP32 + copies, trainable
    own = trainable / trainer.world_size if model.full or trainer.strategy == "deepspeed" else trainable
    tower = 0 if model.full and shapes.trains_vision else shapes.vision.weights
    # A pass gathers the embeddings, the head and two layers whole. Trained ones have their gradients beside them.
    root = total - language.weights - tower - (0 if model.full else trainable)
    gathered = root * itemsize + 2 * language.weights / language.layers * body_itemsize
    frozen = tower * itemsize + (frozen - tower * itemsize) / trainer.world_size
    return frozen + own * _FP32 + (2 * gathered if model.full else gathered + copies), own


def _quantised_bytes(settings: Settings) -> float:
    if settings.model.use_8bit:
        return 1
    return 0.5 + (1 if settings.model.nested_quant else _FP32) / 64  # a scale for each block of 64


def _optimizer_bytes(name: str) -> int:
    moments = 2 if "adam" in name else 0 if name in ("sgd", "adafactor") else 1
    return moments * (1 if name.endswith("8bit") else _FP32)


def _saved_per_value(settings: Settings, itemsize: int) -> float:
    """The bytes kept for the backward pass, for each of a `Stack`'s values. docs/benchmarks.md has the measurements."""
    if settings.model.full:
        return itemsize * (1.2 if itemsize == _FP32 else 1.5)
    return itemsize * ((1.15 if itemsize == _FP32 else 1.35) + 0.9 * bool(settings.lora.dropout))


def _activations(work: Pass, shapes: Shapes, path: FastPath, itemsize: int, settings: Settings) -> float:
    language, vision, saved = shapes.language, shapes.vision, _saved_per_value(settings, itemsize)
    per_token, per_patch = language.values / language.layers, vision.values / vision.layers
    token_bytes, patch_bytes = language.values * saved, vision.values * saved
    if settings.model.gradient_checkpointing:  # one layer's values, and every layer's input
        input_itemsize = _FP32 if settings.model.full else itemsize
        token_bytes = per_token * saved + language.layers * shapes.width * input_itemsize
        patch_bytes = per_patch * saved + vision.values / 18 * input_itemsize  # an input is 1/18 of a layer's values
    if "sparse_logits" in path:
        logits = min(work.labels * shapes.vocabulary, CHUNK_LOGITS) * 3 * _FP32
    else:
        logits = (work.tokens * itemsize + work.labels * 3 * _FP32) * shapes.vocabulary
    language_bytes = work.tokens * (token_bytes + per_token * itemsize) + logits
    if not shapes.trains_vision:
        return max(language_bytes, work.patches * per_patch * itemsize)  # a frozen tower is done before the rest starts
    return language_bytes + work.patches * patch_bytes

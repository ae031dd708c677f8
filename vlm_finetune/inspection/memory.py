"""An estimate of one device's peak memory. docs/check.md states its error."""

from vlm_finetune.config import Settings
from vlm_finetune.fast.head import CHUNK_LOGITS
from vlm_finetune.fast.parts import FastPath
from vlm_finetune.inspection.shapes import Shapes
from vlm_finetune.inspection.workload import Pass, Workload

RUNTIME_BYTES = {"cpu": 10**9, "mps": 10**9, "cuda": 10**9}
"""Python and the libraries on a CPU; the context and its work space on a GPU."""

_FP32 = 4


def estimate_memory(settings: Settings, shapes: Shapes, work: Workload, device: str, itemsize: int) -> dict[str, int]:
    """Bytes, by what they hold."""
    parameters = list(shapes.outline.parameters())
    trainable = sum(each.numel() for each in parameters if each.requires_grad)
    frozen = sum(each.numel() for each in parameters) - trainable
    weights: float = frozen * itemsize + trainable * _FP32
    if settings.model.quantisation_flag:
        weights += shapes.language.weights * (_quantised_bytes(settings) - itemsize)
    shards = settings.trainer.world_size if settings.trainer.shards else 1
    replicated = 0 if shapes.trains_vision else shapes.vision.weights * itemsize
    recomputes = settings.model.gradient_checkpointing
    parts = {
        "weights": replicated + (weights - replicated) / shards,
        "gradients_and_optimizer": trainable * (_FP32 + _optimizer_bytes(settings.optimizer.name)) / shards,
        "activations": max(_activations(each, shapes, work.path, itemsize, recomputes) for each in work.passes),
        "runtime": RUNTIME_BYTES[device],
    }
    rounded = {name: round(size) for name, size in parts.items()}
    return {"total": sum(rounded.values()), **rounded}


def _quantised_bytes(settings: Settings) -> float:
    if settings.model.use_8bit:
        return 1
    return 0.5 + (1 if settings.model.nested_quant else _FP32) / 64  # a scale for each block of 64


def _optimizer_bytes(name: str) -> int:
    moments = 2 if "adam" in name else 0 if name in ("sgd", "adafactor") else 1
    return moments * (1 if name.endswith("8bit") else _FP32)


def _activations(work: Pass, shapes: Shapes, path: FastPath, itemsize: int, recomputes: bool) -> float:
    language, vision = shapes.language, shapes.vision
    per_token, per_patch = language.values / language.layers, vision.values / vision.layers
    kept = per_token + language.layers * shapes.width if recomputes else language.values
    if "sparse_logits" in path:
        logits = min(work.labels * shapes.vocabulary, CHUNK_LOGITS) * 3 * _FP32
    else:
        logits = (work.tokens * itemsize + work.labels * 3 * _FP32) * shapes.vocabulary
    language_bytes = work.tokens * (kept + per_token) * itemsize + logits
    if not shapes.trains_vision:
        return max(language_bytes, work.patches * per_patch * itemsize)  # a frozen tower is done before the rest starts
    kept = per_patch + vision.values / 18 if recomputes else vision.values  # a layer's input is 1/18 of its values
    return language_bytes + work.patches * kept * itemsize

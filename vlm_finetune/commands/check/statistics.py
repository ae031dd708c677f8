"""The statistics that `check` prints, as JSON."""

from dataclasses import asdict
from typing import Any

import numpy as np
from torch import nn

from vlm_finetune.commands.check.boxes import box_warnings
from vlm_finetune.commands.check.memory import estimate_memory
from vlm_finetune.commands.check.overlap import EXAMPLES, overlap_statistics
from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.commands.check.sizing import size_up
from vlm_finetune.commands.check.workload import estimate_workload
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import candidate_parts
from vlm_finetune.models.precision import compute_dtype, precision_name
from vlm_finetune.utils.terminal import counted

FORMAT_VERSION = 1
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_RECOGNISED = ("source", "format", "layouts", "unread_columns", "image_roots")


def gather_statistics(
    data: FinetuneDataModule, outline: nn.Module, device: str, gpu_gb: float | None
) -> dict[str, Any]:
    settings, (train, validation) = data.settings, data.splits
    dtype = compute_dtype(settings.model.precision, device, data.encoder.spec.config)
    shapes = Shapes(outline, data.encoder)
    path = candidate_parts(data.encoder.spec, settings, shapes.trains_vision)
    work = estimate_workload(data, shapes, path, device, dtype.itemsize)
    splits = [split for split in data.splits if split is not None]
    parts = [part for split in splits for part in split.parts.values() or [split]]
    return {
        "format_version": FORMAT_VERSION,
        "model": settings.model.name,
        "device": device,
        "precision": precision_name(dtype),
        "steps": data.total_steps,
        "train": _split_statistics(train),
        "validation": None if validation is None else _split_statistics(validation),
        "datasets": {name: _split_statistics(train.parts[name]) | each for name, each in mix_statistics(data).items()},
        "images_in_both": overlap_statistics(data),
        "truncated_rows": sum({each.index.folder: each.index.summary["truncated_rows"] for each in parts}.values()),
        "fast_path": {
            "on": path.on,
            "off": path.off,
            "saved_share": work.saved_share,
            "tokens": {"stock": work.stock_tokens, "fast": work.tokens},
            "image_encodings": {"stock": work.stock_images, "fast": work.images},
        },
        "feature_store": {"images": work.stored_images, "bytes": work.store_bytes, "cap_bytes": work.store_cap_bytes},
        "memory_bytes": estimate_memory(data, shapes, device),
        "least_memory_bytes": estimate_memory(data, shapes, device, least=True),
        "gpu_fit": None if gpu_gb is None else size_up(data, shapes, gpu_gb),
        "warnings": box_warnings(train, data.encoder.spec),
        "bad_rows": [asdict(problem) for split in splits for problem in split.problems()],
    }


def _split_statistics(split: Split) -> dict[str, Any]:
    facts = split.index.facts[split.numbers]

    def place(number: int) -> str:
        return split.index.row(split.numbers[number]).location

    _, firsts, kinds = np.unique(facts["content"], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[kinds] != np.arange(len(facts)))
    return {
        **{name: split.index.summary[name] for name in _RECOGNISED},
        "rows": len(split),
        "images": len(split.distinct_images()),
        "tokens": _spread(facts["tokens"]),
        "supervised_tokens": _spread(facts["labels"]),
        "longest_row": place(int(np.argmax(facts["tokens"]))),
        "duplicates": {
            "rows": len(repeats),
            "examples": [{"location": place(row), "repeats": place(firsts[kinds[row]])} for row in repeats[:EXAMPLES]],
        },
    }


def _spread(values: Any) -> dict[str, int]:
    found = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
    return {**dict(zip(_PERCENTILES, map(int, found), strict=True)), "total": int(values.sum())}


def mix_statistics(data: FinetuneDataModule) -> dict[str, dict[str, Any]]:
    """By name. Empty without --mix."""
    (train, validation), sampler = data.splits, data.sampler
    if not train.parts:
        return {}
    parts = list(train.parts.values())
    shares = sampler.shares(list(map(len, parts)))
    labels = shares * [part.index.facts["labels"][part.numbers].mean() for part in parts]
    epochs, rest = divmod(data.total_steps, sampler.steps_per_epoch)
    drawn = shares * (epochs * len(train) + rest * sampler.batch_size)
    return {
        each.name: {
            "dataset": each.data.dataset,
            "rows": len(part),
            "validation_rows": len(validation.parts.get(each.name, ())) if validation else 0,
            "share": float(shares[place]),
            "supervised_share": float(labels[place] / labels.sum()) if np.any(labels) else None,
            "repeats": float(drawn[place] / len(part)),
            "prompt": each.data.prompt,
        }
        for place, (each, part) in enumerate(zip(mix_components(data.settings.data), parts, strict=True))
    }


def share_in_words(name: str, figures: dict[str, Any]) -> str:
    tokens = f" and {_percent(share)} of the supervised tokens" if (share := figures["supervised_share"]) else ""
    times = figures["repeats"]
    seen = f"each row is seen about {counted(round(times), 'time')}" if times >= 10 else ""
    seen = seen or (f"each row is seen about {times:.2g} time(s)" if times >= 1 else f"{_percent(times)} of it is seen")
    return f"{name}: {_percent(figures['share'])} of the rows{tokens}; {seen}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"

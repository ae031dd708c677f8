"""Computes the statistics that `check` shows, in the form in which `check --json` prints them."""

from dataclasses import asdict
from operator import attrgetter
from typing import Any

import numpy as np
from torch import nn

from vlm_finetune.commands.check.boxes import box_warnings
from vlm_finetune.commands.check.memory import estimate_memory
from vlm_finetune.commands.check.overlap import EXAMPLES, overlap_statistics
from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.commands.check.sizing import size_up
from vlm_finetune.commands.check.workload import estimate_workload
from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import candidate_parts
from vlm_finetune.models.precision import compute_dtype, precision_name
from vlm_finetune.utils.terminal import counted
from vlm_finetune.utils.user_code import code_name

FORMAT_VERSION = 1
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_RECOGNISED = ("source", "format", "layouts", "unread_columns", "image_roots")


def gather_statistics(
    data: FinetuneDataModule, outline: nn.Module, device: str, gpu_gb: float | None
) -> dict[str, Any]:
    """Return the JSON object of `check --json`, without its `rows`. `gpu_gb` is the value of --gpu-memory."""
    settings, (train, validation) = data.settings, data.splits
    dtype = compute_dtype(settings.model.precision, device, data.encoder.spec.config)
    shapes = Shapes(outline, data.encoder, settings)
    path = candidate_parts(data.encoder.spec, settings, shapes.trains_whole_tower)
    work = estimate_workload(data, shapes, path, device, dtype.itemsize)
    shares = mix_statistics(data)
    splits = [split for split in data.splits if split is not None]
    return {
        "format_version": FORMAT_VERSION,
        "model": settings.model.name,
        "device": device,
        "precision": precision_name(dtype),
        "steps": data.total_steps,
        "train": _split_statistics(train),
        "validation": None if validation is None else _split_statistics(validation),
        "datasets": {name: _split_statistics(train.parts[name]) | share for name, share in shares.items()},
        "images_in_both": overlap_statistics(data),
        "truncated_rows": sum(summary["truncated_rows"] for summary in scan_summaries(data)),
        "fast_path": {
            "on": path.on,
            "off": path.off,
            "saved_share": work.saved_share,
            "tokens": {"stock": work.stock_tokens, "fast": work.tokens},
            "image_encodings": {"stock": work.stock_images, "fast": work.images},
        },
        "feature_store": work.store,
        "memory_bytes": estimate_memory(data, shapes, device),
        "least_memory_bytes": estimate_memory(data, shapes, device, least=True),
        "gpu_fit": None if gpu_gb is None else size_up(data, shapes, gpu_gb),
        "warnings": box_warnings(train, data.encoder.spec),
        "user_code": user_code_names(settings),
        "bad_rows": [asdict(problem) for split in splits for problem in split.problems()],
    }


def scan_summaries(data: FinetuneDataModule) -> list[dict[str, Any]]:
    """Return the summary of each scan behind the run's splits. An index that both splits share counts once."""
    indexes = [index for split in data.splits if split is not None for index in split.index.datasets]
    return list({index.folder: index.summary for index in indexes}.values())


def user_code_names(settings: Settings) -> dict[str, str]:
    """Return the name of each piece of the user's own code that the run has, by the path of its setting."""
    paths = [declared.path for declared in Settings.all_declared() if declared.about.is_code]
    pieces = {path: attrgetter(path)(settings) for path in paths}
    return {path: code_name(code) for path, code in pieces.items() if code is not None}


def _split_statistics(split: Split) -> dict[str, Any]:
    """Return how a split was read, the lengths of its rows, and its duplicates."""
    facts = split.index.facts[split.numbers]

    def location(position: int) -> str:
        return split.index.row(split.numbers[position]).location

    _, firsts, inverse = np.unique(facts["content"], return_index=True, return_inverse=True)
    repeats = np.flatnonzero(firsts[inverse] != np.arange(len(facts)))
    examples = [{"location": location(row), "repeats": location(firsts[inverse[row]])} for row in repeats[:EXAMPLES]]
    return {
        **{name: split.index.summary[name] for name in _RECOGNISED},
        "rows": len(split),
        "images": len(split.distinct_images()),
        "tokens": _spread(facts["tokens"]),
        "supervised_tokens": _spread(facts["labels"]),
        "longest_row": location(int(np.argmax(facts["tokens"]))),
        "duplicates": {
            "rows": len(repeats),
            "examples": examples,
        },
    }


def _spread(values: Any) -> dict[str, int]:
    """Return the percentiles and the sum of an array of counts."""
    found = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
    return {**dict(zip(_PERCENTILES, map(int, found), strict=True)), "total": int(values.sum())}


def mix_statistics(data: FinetuneDataModule) -> dict[str, dict[str, Any]]:
    """Return each dataset's share of the rows and of the loss, by its name. The result is empty without --mix."""
    (train, validation), sampler = data.splits, data.sampler
    if not data.settings.data.mix:
        return {}
    parts = list(train.parts.values())
    shares = sampler.shares(train.dataset_sizes)
    labels = shares * [part.index.facts["labels"][part.numbers].mean() for part in parts]
    epochs, rest = divmod(data.total_steps, sampler.steps_per_epoch)
    drawn = shares * (epochs * len(train) + rest * sampler.batch_size)
    return {
        dataset.name: {
            "dataset": dataset.data.dataset,
            "rows": len(part),
            "validation_rows": len(validation.parts.get(dataset.name, ())) if validation else 0,
            "share": float(shares[position]),
            "supervised_share": float(labels[position] / labels.sum()) if np.any(labels) else None,
            "repeats": float(drawn[position] / len(part)),
            "prompt": dataset.data.prompt,
        }
        for position, (dataset, part) in enumerate(zip(mix_components(data.settings.data), parts, strict=True))
    }


def share_in_words(name: str, statistics: dict[str, Any]) -> str:
    """Return one dataset's item of `mix_statistics` as a line for the plan."""
    shares = f"{_percent(statistics['share'])} of the rows"
    if statistics["supervised_share"]:
        shares += f" and {_percent(statistics['supervised_share'])} of the supervised tokens"
    times = statistics["repeats"]
    if times >= 10:
        seen = f"each row is seen about {counted(round(times), 'time')}"
    elif times >= 1:
        seen = f"each row is seen about {times:.2g} time(s)"
    else:
        seen = f"{_percent(times)} of it is seen"
    return f"{name}: {shares}; {seen}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"

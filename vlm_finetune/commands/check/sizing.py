"""Works out whether a run fits on a GPU of a given size, and which flags would make it fit."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from math import ceil, inf
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import torch

from vlm_finetune.commands.check.memory import chooses_checkpointing, estimate_memory
from vlm_finetune.commands.check.remedies import Remedy, memory_remedies
from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.data.index.scan import index_rows
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.devices import USABLE_SHARE
from vlm_finetune.models.loading import outline_model
from vlm_finetune.models.precision import bf16_is_fast, compute_dtype
from vlm_finetune.utils.errors import UserError

MOST_OPTIONS = 3
SAMPLED_ROWS = 2000
"""How many rows of each dataset are tokenized again to estimate the memory at another --max-image-tokens."""
_LARGEST_ROWS = 16
_GPU_COUNTS = {"trainer.devices", "trainer.num_nodes"}
# Changing a setting with one of these prefixes does not change the model's outline.
_SAME_OUTLINE = (
    "data.",
    "fast.",
    "optimizer.",
    "trainer.devices",
    "model.gradient_",
    "model.nested_quant",
    "model.max_image_tokens",
)


def size_up(data: FinetuneDataModule, shapes: Shapes, gigabytes: float) -> dict[str, Any]:
    """Return `gpu_fit` of `check --json`: whether the run fits on such a GPU, and if not, which flags would help."""
    settings, usable = data.settings, round(gigabytes * 10**9 * USABLE_SHARE)
    half_precision = None
    if compute_dtype(settings.model.precision, "cuda", data.encoder.spec.config) == torch.float32:
        half_precision = "fp16" if torch.cuda.is_available() and not bf16_is_fast("cuda") else "bf16"
    remedies = list(memory_remedies(settings, half_precision, "cuda", data.encoder.spec.image_budget))
    options: list[dict[str, Any]] = []
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        estimates = _Estimates(data, shapes, Path(scratch))
        fits = estimates.need([]) <= usable
        while not fits and len(options) < MOST_OPTIONS:
            chosen = _least_harmful(remedies, estimates, usable)
            if estimates.need(chosen.values()) > usable:
                break
            options.append(estimates.describe(list(chosen.values())))
            # The next option must do without more GPUs, or else without the most harmful remedy of this option.
            more_gpus = [position for position, remedy in chosen.items() if remedy.settings.keys() & _GPU_COUNTS]
            del remedies[max(more_gpus or chosen)]
        closest = None if fits or options else estimates.describe(list(chosen.values()))
    return {
        "gpu_bytes": round(gigabytes * 10**9),
        "usable_bytes": usable,
        "fits": fits,
        "checkpointed_layers": _checkpointed_layers(data, shapes, usable) if fits else None,
        "options": options,
        "closest": closest,
    }


def _checkpointed_layers(data: FinetuneDataModule, shapes: Shapes, usable: int) -> int:
    """Estimate how many of the language model's layers a run that fits will checkpoint."""
    settings, layers = data.settings, shapes.language.layers
    if not chooses_checkpointing(settings, "cuda"):
        return layers if settings.model.gradient_checkpointing else 0
    without = replace(settings, model=replace(settings.model, gradient_checkpointing=False))
    least, most = (estimate_memory(data, shapes, "cuda", True, each)["total"] for each in (settings, without))
    return 0 if most <= usable else ceil(layers * (most - usable) / (most - least))


def _least_harmful(remedies: list[list[Remedy]], estimates: "_Estimates", usable: int) -> dict[int, Remedy]:
    """Return a small set of remedies with which the run fits, by their positions in `remedies`.

    This first adds the strongest form of each remedy until the run fits. It then drops or softens each one as far as
    the run still fits, starting with the most harmful. If nothing fits, it returns the set that comes closest.
    """
    chosen: dict[int, Remedy] = {}
    for position, forms in enumerate(remedies):
        need = estimates.need(chosen.values())
        if need <= usable:
            break
        if estimates.need([*chosen.values(), forms[-1]]) <= need:
            chosen[position] = forms[-1]
    enough = max(usable, estimates.need(chosen.values()))
    for position in reversed(list(chosen)):
        others = {other: remedy for other, remedy in chosen.items() if other != position}
        trials = [others, *(chosen | {position: form} for form in remedies[position])]
        chosen = next(trial for trial in trials if estimates.need(trial.values()) <= enough)
    return chosen


class _Estimates:
    """Estimates the memory of the run with some settings changed.

    The rows are tokenized again only for another image budget, and then only a sample of them. The model's outline is
    built again only if the changed settings affect it.
    """

    def __init__(self, data: FinetuneDataModule, shapes: Shapes, scratch: Path) -> None:
        self._data, self._scratch = data, scratch
        self._settings, self._has_images = data.settings, data.splits[0].index.summary["images"] > 0
        self._by_image_budget = {data.settings.model.max_image_tokens: data}
        self._outlines = {"": shapes.outline}
        self._needs: dict[str, float] = {}

    def need(self, remedies: Iterable[Remedy]) -> float:
        """Return the least bytes that one GPU needs with these remedies, or infinity if a run would refuse them."""
        changes = _merged(remedies)
        key = repr(changes)
        if key not in self._needs:
            try:
                self._needs[key] = self._estimate(changes)
            except UserError:
                self._needs[key] = inf
        return self._needs[key]

    def describe(self, remedies: list[Remedy]) -> dict[str, Any]:
        """Describe this set of remedies, as one item of `gpu_fit.options` in `check --json`."""
        return {
            "flags": [remedy.flags for remedy in remedies],
            "settings": _merged(remedies),
            "harms": [remedy.harm for remedy in remedies if remedy.harm],
            "least_bytes": self.need(remedies),
        }

    def _estimate(self, changes: dict[str, Any]) -> int:
        """Return the least bytes on one GPU with these settings changed. Raise if a run would refuse them."""
        settings = copy.deepcopy(self._settings)
        for path, value in changes.items():
            settings.assign(path, value)
        data = FinetuneDataModule(settings)
        budget = (settings if self._has_images else self._settings).model.max_image_tokens
        if budget not in self._by_image_budget:
            data.splits = self._sample_encoded_by(data.encoder), None
            self._by_image_budget[budget] = data
        scanned = self._by_image_budget[budget]
        data.encoder, data.splits = scanned.encoder, scanned.splits
        key = " ".join(f"{path}={value}" for path, value in changes.items() if not path.startswith(_SAME_OUTLINE))
        if key not in self._outlines:
            self._outlines[key] = outline_model(data.encoder.spec, settings)
        shapes = Shapes(self._outlines[key], data.encoder, settings)
        return estimate_memory(data, shapes, "cuda", least=True)["total"]

    def _sample_encoded_by(self, encoder: RowEncoder) -> Split:
        """Return a sample of the training rows, with the token counts that this encoder gives them."""
        settings, parts = self._settings, {}
        for dataset in mix_components(settings.data):
            part = self._data.splits[0].parts[dataset.name]
            rows = map(part.index.row, _sample(part))
            folder = Path(mkdtemp(dir=self._scratch))
            index = index_rows(rows, encoder, dataset.data, settings.objective.needs.row_kind, folder)
            if not len(index):
                raise UserError(f"No row of {dataset.name} can be trained with this --max-image-tokens.")
            parts[dataset.name] = Split(index, np.arange(len(index)))
        return Split.joined(parts, bool(settings.data.mix))


def _sample(part: Split) -> Numbers:
    """Return the numbers of a dataset's first rows, and of the rows that decide the peak memory."""
    facts = part.index.facts[part.numbers]
    tokens = np.maximum(facts["tokens"], facts["rejected_tokens"])
    # With small images, the longest row may be the one with the most text after its image.
    sizes = tokens, tokens - facts["prefix_tokens"], facts["labels"], facts["image_count"]
    largest = [part.numbers[np.argsort(size)[-_LARGEST_ROWS:]] for size in sizes]
    return np.unique(np.concatenate([part.numbers[:SAMPLED_ROWS], *largest]))


def _merged(remedies: Iterable[Remedy]) -> dict[str, Any]:
    """Return the settings that these remedies change, by path."""
    return {path: value for remedy in remedies for path, value in remedy.settings.items()}

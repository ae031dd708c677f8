"""Whether a run fits a GPU of a given size, and which flags would make it fit."""

import copy
from collections.abc import Iterable
from math import inf
from typing import Any

import torch

from vlm_finetune.commands.check.memory import estimate_memory
from vlm_finetune.commands.check.remedies import Remedy, memory_remedies
from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.data.splits import scan_splits
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.devices import USABLE_SHARE
from vlm_finetune.models.loading import outline_model
from vlm_finetune.models.precision import bf16_is_fast, compute_dtype
from vlm_finetune.utils.errors import UserError

MOST_OPTIONS = 3
_GPU_COUNTS = {"trainer.devices", "trainer.num_nodes"}
_LEAVE_THE_OUTLINE = ("data.", "fast.", "optimizer.", "trainer.devices", "model.gradient_", "model.max_image_tokens")


def size_up(data: FinetuneDataModule, shapes: Shapes, gigabytes: float) -> dict[str, Any]:
    """The statistics of `gpu_fit`."""
    settings, usable = data.settings, round(gigabytes * 10**9 * USABLE_SHARE)
    estimates, half = _Estimates(data, shapes), None
    if compute_dtype(settings.model.precision, "cuda", data.encoder.spec.config) == torch.float32:
        half = "fp16" if torch.cuda.is_available() and not bf16_is_fast("cuda") else "bf16"
    remedies = list(memory_remedies(settings, half))
    options: list[dict[str, Any]] = []
    fits = estimates.need([]) <= usable
    while not fits and len(options) < MOST_OPTIONS:
        chosen = _least_harmful(remedies, estimates, usable)
        if estimates.need(chosen.values()) > usable:
            break
        options.append(estimates.describe(list(chosen.values())))
        # The next option does without more GPUs, or else without this one's worst.
        more_gpus = [place for place, each in chosen.items() if each.settings.keys() & _GPU_COUNTS]
        del remedies[max(more_gpus or chosen)]
    return {
        "gpu_bytes": round(gigabytes * 10**9),
        "usable_bytes": usable,
        "fits": fits,
        "options": options,
        "closest": None if fits or options else estimates.describe(list(chosen.values())),
    }


def _least_harmful(remedies: list[list[Remedy]], estimates: "_Estimates", usable: int) -> dict[int, Remedy]:
    """By their places. Adds the strongest form of each until the run fits, then softens them, the worst first."""
    chosen: dict[int, Remedy] = {}
    for place, forms in enumerate(remedies):
        need = estimates.need(chosen.values())
        if need <= usable:
            break
        if estimates.need([*chosen.values(), forms[-1]]) <= need:
            chosen[place] = forms[-1]
    enough = max(usable, estimates.need(chosen.values()))
    for place in reversed(list(chosen)):
        others = {other: remedy for other, remedy in chosen.items() if other != place}
        trials = [others, *(chosen | {place: form} for form in remedies[place])]
        chosen = next(trial for trial in trials if estimates.need(trial.values()) <= enough)
    return chosen


class _Estimates:
    """Of the run with other settings. Rows are scanned and the model is outlined again only where they would differ."""

    def __init__(self, data: FinetuneDataModule, shapes: Shapes) -> None:
        self._settings, self._has_images = data.settings, data.splits[0].index.summary["images"] > 0
        self._scanned = {data.settings.model.max_image_tokens: data}
        self._outlines = {"": shapes.outline}
        self._needs: dict[str, float] = {}

    def need(self, remedies: Iterable[Remedy]) -> float:
        """The least bytes on one GPU. Infinite where a run would refuse these settings."""
        changes = _merged(remedies)
        if (key := repr(changes)) not in self._needs:
            try:
                self._needs[key] = self._estimate(changes)
            except UserError:
                self._needs[key] = inf
        return self._needs[key]

    def describe(self, remedies: list[Remedy]) -> dict[str, Any]:
        return {
            "flags": [remedy.flags for remedy in remedies],
            "settings": _merged(remedies),
            "harms": [remedy.harm for remedy in remedies if remedy.harm],
            "least_bytes": self.need(remedies),
        }

    def _estimate(self, changes: dict[str, Any]) -> int:
        settings = copy.deepcopy(self._settings)
        for path, value in changes.items():
            settings.assign(path, value)
        data = FinetuneDataModule(settings)
        budget = (settings if self._has_images else self._settings).model.max_image_tokens
        if budget not in self._scanned:
            data.splits = scan_splits(data.encoder, settings)
            self._scanned[budget] = data
        scanned = self._scanned[budget]
        data.encoder, data.splits = scanned.encoder, scanned.splits
        key = " ".join(f"{path}={value}" for path, value in changes.items() if not path.startswith(_LEAVE_THE_OUTLINE))
        if key not in self._outlines:
            self._outlines[key] = outline_model(data.encoder.spec, settings)
        return estimate_memory(data, Shapes(self._outlines[key], data.encoder), "cuda", least=True)["total"]


def _merged(remedies: Iterable[Remedy]) -> dict[str, Any]:
    return {path: value for remedy in remedies for path, value in remedy.settings.items()}

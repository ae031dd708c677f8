"""Merges a run's weights, and has an exporter write them into a new folder."""

import gc
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from vlm_finetune.config.run_flags import EXPORTING, WEIGHTS, as_path
from vlm_finetune.errors import UserError, raise_together
from vlm_finetune.exporters.base import Exporter
from vlm_finetune.exporters.gguf.exporter import GgufExporter
from vlm_finetune.exporters.stock import StockExporter
from vlm_finetune.isolation import isolated
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.precision import DTYPES, compute_dtype
from vlm_finetune.models.quantisation import is_prequantised
from vlm_finetune.ownership import writing_folder
from vlm_finetune.saved_runs.card import model_card
from vlm_finetune.saved_runs.saved_run import SavedRun
from vlm_finetune.saved_runs.weights import load_tuned_model

EXPORTERS: dict[str, Exporter] = {"transformers": StockExporter(), "gguf": GgufExporter()}


@dataclass(frozen=True)
class Export:
    """What `export` wrote. It can stand wherever its folder's path can."""

    folder: Path
    precision: str
    notes: list[str]
    """What the check found, and how to serve the folder."""

    def __fspath__(self) -> str:
        return str(self.folder)


def export(run: str | PathLike[str], output: str | PathLike[str], *, verbose: bool = False, **flags: Any) -> Export:
    """Merge a run into weights that stock transformers loads or, with `format="gguf"`, llama.cpp.

    Args:
        run: What `train` returned, a run folder, or the folder of an adapter or a model.
        output: A new or empty folder. It is filled only once all is written and checked.
        verbose: Show the libraries' own logs and warnings.
        **flags: Any flag of the `export` command, such as `checkpoint="best"` or `precision="bf16"`.

    Raises:
        UserError: An argument is wrong. The message names the mend.
    """
    with isolated(verbose):
        return _export(SavedRun.open(run, flags, WEIGHTS + EXPORTING), as_path(output, "--output"))


def _export(run: SavedRun, output: Path) -> Export:
    """Merging and both forward passes are in fp32 on the CPU, so weights are rounded once, as they are written."""
    settings, exporter = run.settings.model, EXPORTERS[run.flags.get("format", "transformers")]
    if is_prequantised(run.spec.config):
        raise UserError(
            f"{settings.name} is quantised, so nothing can be merged into it. "
            "Pass its original as --model, with --allow-other-base."
        )
    raise_together(exporter.problems(run))
    named = DTYPES.get(run.flags.get("precision") or run.summary.get("precision", ""))
    dtype = named or compute_dtype(settings.precision, device_type("auto"), run.spec.config)
    with writing_folder(output, must_be_empty=True) as staged:
        whole = replace(settings, use_4bit=False, use_8bit=False, device_map=None, attn_implementation=None)
        model = load_tuned_model(run, whole, torch.float32, torch.device("cpu"))
        expected = exporter.probe(model, run)
        model = model.merge_and_unload(safe_merge=True) if isinstance(model, PeftModel) else model
        exporter.write(model, run, dtype, staged)
        del model
        gc.collect()
        notes = [exporter.check(staged, run, dtype, expected)]
        steps = run.step or run.result_step
        boxes = run.boxes["convention"] if run.boxes else None
        card = model_card(run.spec, run.settings, dtype, steps, exported=True, usage=exporter.usage(run), boxes=boxes)
        card.save(staged / "README.md")
    if flag := settings.quantisation_flag:
        notes.append(f"The base weights are unquantised here. The run had {flag}, so some answers may change.")
    return Export(output.absolute(), exporter.precision(run, dtype), [*notes, exporter.how_to_serve(run, output)])

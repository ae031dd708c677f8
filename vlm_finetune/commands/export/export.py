"""Merges a run's adapter into its base model, writes the result into a new folder, and checks it."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal
from transformers import PreTrainedModel

from vlm_finetune.commands.export.answers import advice_on_differences, answered_sample
from vlm_finetune.commands.export.base import Exporter, unquantised
from vlm_finetune.commands.export.gguf.exporter import GgufExporter
from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.commands.export.stock import StockExporter
from vlm_finetune.commands.export.template import exported_spec
from vlm_finetune.config.run_flags import EXPORTING, WEIGHTS, as_path
from vlm_finetune.config.sharing import remove_local_paths
from vlm_finetune.data.row import BadRow
from vlm_finetune.models.anatomy import language_layers, layer_parameters
from vlm_finetune.models.devices import free_bytes, free_memory
from vlm_finetune.models.loading import CPU, outline_base
from vlm_finetune.models.precision import DTYPES
from vlm_finetune.models.quantisation import is_prequantised
from vlm_finetune.models.unread import UnreadWeights
from vlm_finetune.runs.card import model_card
from vlm_finetune.runs.card_images import server_warning
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import load_tuned_model, load_tuned_unread, needs_all_weights
from vlm_finetune.utils.errors import UserError, first_line, out_of_memory_explained, raise_together
from vlm_finetune.utils.files import free_disk_bytes
from vlm_finetune.utils.isolation import isolated
from vlm_finetune.utils.ownership import writing_folder
from vlm_finetune.utils.terminal import counted, track, warn

EXPORTERS: dict[str, Exporter] = {"transformers": StockExporter(), "gguf": GgufExporter()}
_LAYER_COPIES = 2
"""A layer is in memory once as it was read, and at most once more as it is merged and cast."""


@dataclass(frozen=True)
class Export:
    """Contains the result of `export`. You can pass it to any function that takes the path of its folder."""

    folder: Path
    precision: str
    notes: list[str]
    """What the checks found, and how to serve the folder."""
    compared_rows: int = 0
    """The number of rows on which the export's answers were compared with the run's."""
    differing_rows: list[str] = field(default_factory=list)
    """The locations of the rows on which the answers differ."""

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
        UserError: An argument is wrong. The message says how to fix it.
    """
    with isolated(verbose):
        return _export(SavedRun.open(run, flags, WEIGHTS + EXPORTING), as_path(output, "--output"))


def _export(run: SavedRun, output: Path) -> Export:
    settings, exporter = run.settings.model, EXPORTERS[run.flags.get("format", "transformers")]
    if is_prequantised(run.spec.config):
        raise UserError(
            f"{settings.name} is quantised, so nothing can be merged into it. "
            "Pass its original as --model, with --allow-other-base."
        )
    raise_together(exporter.problems(run))
    with writing_folder(output, must_be_empty=True, flag="--output") as staged:
        dtype, notes = _write_checked(exporter, run, staged)
        compared, differing, note = _compare_answers(exporter, run, staged, dtype)
        steps = run.step or run.result_step
        boxes = run.boxes["convention"] if run.boxes else None
        card = model_card(
            exported_spec(run),
            run.settings,
            dtype,
            steps,
            exported=True,
            usage=exporter.usage(run),
            boxes=boxes,
            has_custom_rates=bool({"optimizer.factory", "schedule.factory"} & run.saved_code.keys()),
            is_model_labelled=bool(run.provenance and run.provenance.model_labelled),
        )
        card.save(staged / "README.md")
    flag = settings.quantisation_flag
    if flag:
        notes.append(f"The base weights are unquantised here. The run had {flag}, so some answers may change.")
    if warning := server_warning(exported_spec(run).processor):
        warn(warning)
    notes += [note, exporter.how_to_serve(run, output, dtype)]
    return Export(output.absolute(), exporter.precision(run, dtype), notes, compared, differing)


@out_of_memory_explained(lambda: "Merging needs more free memory on this machine. No GPU is needed.")
def _write_checked(exporter: Exporter, run: SavedRun, staged: Path) -> tuple[torch.dtype, list[str]]:
    """Merge, write and check the weights, and return their dtype with notes for the user.

    The merge is in fp32 on the CPU, so the weights are rounded only once, as they are written.
    """
    outline = outline_base(run.spec, run.settings.model)
    _require_memory(run, outline)
    _require_disk(exporter, run, DTYPES.get(run.flags.get("precision", ""), torch.bfloat16), outline, staged)
    model = _open_layered(run)
    dtype, reason = exporter.choose_dtype(model, run)
    _require_disk(exporter, run, dtype, outline, staged)
    expected = exporter.probe(model, run)
    model.merge()
    exporter.write(model, run, dtype, staged)
    remove_local_paths(staged)
    del model
    free_memory()
    finding = exporter.check(staged, run, dtype, expected)
    free_memory()
    return dtype, [finding, reason] if reason else [finding]


def _open_layered(run: SavedRun) -> LayeredModel:
    """Open the tuned model. Its layers stay in their files, unless loading needs all weights at once."""
    settings = unquantised(run.settings.model)
    if needs_all_weights(run):
        return LayeredModel(load_tuned_model(run, settings, torch.float32, CPU), UnreadWeights())
    return LayeredModel(*load_tuned_unread(run, settings, torch.float32))


def _require_memory(run: SavedRun, outline: PreTrainedModel) -> None:
    """Raise a `UserError` if the host lacks the memory for the weights that merging has at one time."""
    weights = outline.num_parameters()
    if not needs_all_weights(run):
        largest_layer = max(
            (sum(map(torch.numel, layer.parameters())) for layer in language_layers(outline)), default=0
        )
        weights += _LAYER_COPIES * largest_layer - sum(map(torch.numel, layer_parameters(outline)))
    need, room = weights * torch.float32.itemsize, free_bytes(CPU)
    if need > room:
        without = "Drop --checkpoint, or use" if run.step is not None and needs_all_weights(run) else "Use"
        raise UserError(
            f"Merging this run needs {decimal(need)} of memory, and this machine has {decimal(room)} free. "
            f"{without} a machine with more memory. No GPU is needed."
        )


def _require_disk(
    exporter: Exporter, run: SavedRun, dtype: torch.dtype, outline: PreTrainedModel, staged: Path
) -> None:
    """Raise a `UserError` if the disk lacks the space for an export in `dtype`."""
    need, room = round(outline.num_parameters() * exporter.disk_bytes(run, dtype)), free_disk_bytes(staged)
    if need > room:
        halved = " --precision bf16 would halve that." if exporter.precision(run, dtype) == "fp32" else ""
        raise UserError(
            f"The export needs at least {decimal(need)} on disk, and {staged.parent} has {decimal(room)} free.{halved} "
            "Free some space, or choose an --output on another disk."
        )


def _compare_answers(exporter: Exporter, run: SavedRun, staged: Path, dtype: torch.dtype) -> tuple[int, list[str], str]:
    """Return how many rows were compared, the locations of the rows that differ, and a note for the user."""
    try:
        exporter.require_runner(run)
        sample = answered_sample(run)
        questions = sample.questions
        answers = list(track(exporter.answers(staged, run, questions), "Answering with the export", len(questions)))
    except (UserError, BadRow, torch.OutOfMemoryError) as obstacle:
        # The files have passed their own check. They are worth keeping even if the rows or a large GPU are not at hand.
        return 0, [], f"Its answers were not compared with the run's: {first_line(obstacle)}"
    finally:
        free_memory()
    pairs = zip(questions, answers, strict=True)
    differing = [question.row.location for question, answer in pairs if answer != question.answer]
    note = (
        f"It gives the run's answer on {len(questions) - len(differing)} of {counted(len(questions), 'row')}, "
        f"taken from {sample.source}."
    )
    if differing:
        lines = [
            f"The export's answer differs from the run's on {len(differing)} of {counted(len(questions), 'row')}, "
            f"such as {differing[0]}.",
            *exporter.advice(run, dtype),
            *advice_on_differences(run, sample),
            "To get the answers that `evaluate` scored, use `predict` or `serve` on the run itself.",
        ]
        warn("\n".join(lines))
    return len(questions), differing, note

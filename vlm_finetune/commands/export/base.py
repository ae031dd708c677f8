"""Defines `Exporter`, the protocol of an export format. `export.py` does the loading and merging for all formats."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import torch

from vlm_finetune.commands.export.answers import Question
from vlm_finetune.commands.export.layered import LayeredModel
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.probe import probe_rows
from vlm_finetune.runs.card import Usage
from vlm_finetune.runs.saved_run import SavedRun


class Exporter(Protocol):
    """Writes a merged model in one format, and checks the files. To add a format, add it to `EXPORTERS`."""

    def problems(self, run: SavedRun) -> Iterator[str]:
        """Yield each reason why this run cannot be written in this format. No weights are loaded yet."""

    def choose_dtype(self, model: LayeredModel, run: SavedRun) -> tuple[torch.dtype, str | None]:
        """Choose the `dtype` of the other methods, from the unmerged model. A note explains an unusual choice."""

    def disk_bytes(self, run: SavedRun, dtype: torch.dtype) -> float:
        """Return the most bytes on disk that one weight takes while the files are written."""

    def precision(self, run: SavedRun, dtype: torch.dtype) -> str:
        """Return the name of the type in which the weights are written, such as `bf16` or `q8_0`."""

    def probe(self, model: LayeredModel, run: SavedRun) -> torch.Tensor:
        """Return outputs of the tuned model before it is merged. `check` gets them as `expected`."""

    def write(self, merged: LayeredModel, run: SavedRun, dtype: torch.dtype, staged: Path) -> None:
        """Write the files into the folder `staged`. This may use the model up."""

    def check(self, staged: Path, run: SavedRun, dtype: torch.dtype, expected: torch.Tensor) -> str:
        """Load the files and compare them with `expected`. Return what was found in words, or raise `RunError`."""

    def require_runner(self, run: SavedRun) -> None:
        """Raise `UserError` if the program that `answers` needs is not installed."""

    def answers(self, staged: Path, run: SavedRun, questions: Sequence[Question]) -> Iterator[str | None]:
        """Load the files as their user would, and yield the answer to each question, or None where there is none."""

    def advice(self, run: SavedRun, dtype: torch.dtype) -> Iterator[str]:
        """Yield what would bring this format's answers nearer to the run's."""

    def usage(self, run: SavedRun) -> Usage | None:
        """Return the model card's instructions for using the files, or None if transformers loads them."""

    def how_to_serve(self, run: SavedRun, folder: Path, dtype: torch.dtype) -> str:
        """Return a note with the command that serves the exported folder."""


def unquantised(settings: ModelSettings) -> ModelSettings:
    """Return the settings that load a model whole and on one device, with its default attention."""
    return replace(settings, use_4bit=False, use_8bit=False, device_map=None, attn_implementation=None)


def encoder_with(processor: Any, run: SavedRun) -> RowEncoder:
    """Return an encoder like the run's that uses another processor."""
    encoder = RowEncoder(replace(run.spec, processor=processor), run.encoder.train_on)
    encoder.trained_to_reason, encoder.boxes.name = run.encoder.trained_to_reason, run.encoder.boxes.name
    return encoder


@torch.no_grad()
def probe_logits(model: LayeredModel, encoder: RowEncoder) -> torch.Tensor:
    """Return the logits at the labels of two made-up rows, shape (labels, vocabulary).

    The first row has an image if the model takes images, and the second has none.
    """
    with model.running() as running, TemporaryDirectory() as folder:
        network, rows = Network(running, encoder, torch.float32), probe_rows(encoder, Path(folder))
        return torch.cat([network.label_logits(network.collator()([row])) for row in (rows[0], rows[-1])])

"""What a format must provide. Loading, merging, staging and the model card are in `export`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.commands.export.answers import Question
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.probe import probe_rows
from vlm_finetune.runs.card import Usage
from vlm_finetune.runs.saved_run import SavedRun


class Exporter(Protocol):
    def problems(self, run: SavedRun) -> Iterator[str]:
        """Why this run cannot be written, before any weight loads."""

    def choose_dtype(self, model: nn.Module, run: SavedRun) -> tuple[torch.dtype, str | None]:
        """Choose the `dtype` of the other methods, from the unmerged model. A note explains an unusual choice."""

    def precision(self, run: SavedRun, dtype: torch.dtype) -> str:
        """The name of the written weights' type."""

    def probe(self, model: nn.Module, run: SavedRun) -> torch.Tensor:
        """What `check` compares the files with, from the tuned model before it is merged."""

    def write(self, merged: PreTrainedModel, run: SavedRun, dtype: torch.dtype, staged: Path) -> None:
        """`merged` is in fp32 on the CPU, and may be changed."""

    def check(self, staged: Path, run: SavedRun, dtype: torch.dtype, expected: torch.Tensor) -> str:
        """Try the files, once the merged model is freed. Says what was found, or raises `RunError`."""

    def require_runner(self, run: SavedRun) -> None:
        """Raise `UserError` if the program that `answers` needs is not installed."""

    def answers(self, staged: Path, run: SavedRun, questions: Sequence[Question]) -> Iterator[str | None]:
        """Load the files as their user would, and yield the answer to each question, or None where there is none."""

    def advice(self, run: SavedRun, dtype: torch.dtype) -> Iterator[str]:
        """Yield what would bring this format's answers nearer to the run's."""

    def usage(self, run: SavedRun) -> Usage | None:
        """For the model card, where transformers does not load the files."""

    def how_to_serve(self, run: SavedRun, folder: Path, dtype: torch.dtype) -> str: ...


def unquantised(settings: ModelSettings) -> ModelSettings:
    """Return the settings that load a model whole and on one device, with its default attention."""
    return replace(settings, use_4bit=False, use_8bit=False, device_map=None, attn_implementation=None)


@torch.no_grad()
def probe_logits(model: nn.Module, encoder: RowEncoder) -> torch.Tensor:
    """Of a row with an image, if the model takes any, and of one without."""
    network = Network(model.eval(), encoder, torch.float32)
    with TemporaryDirectory() as folder:
        rows = probe_rows(encoder, Path(folder))
        return torch.cat([network.label_logits(network.collator()([row])) for row in (rows[0], rows[-1])])

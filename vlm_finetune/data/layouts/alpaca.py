"""Alpaca: an instruction, an input that follows it on a new line, and an output."""

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.columns import asked_in
from vlm_finetune.data.row import Turn


def matches(cells: Cells, settings: DataSettings) -> bool:
    return "instruction" in cells and "question" not in cells and bool(cells.first(["input", "output", "context"]))


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    return [asked_in(cells, ["instruction", cells.first(["input", "context"])])]

"""Reads the Alpaca layout: an `instruction`, an `input` that follows it on a new line, and an `output`."""

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.columns import asked_in
from vlm_finetune.data.row import Turn


def matches(cells: Cells, settings: DataSettings) -> bool:
    """Return whether the record has Alpaca's columns."""
    return "instruction" in cells and "question" not in cells and bool(cells.first(["input", "output", "context"]))


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    """Return the user turn. The output is read later, like any answer column."""
    return [asked_in(cells, ["instruction", cells.first(["input", "context"])])]

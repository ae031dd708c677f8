"""Alpaca: an instruction, an input that follows it on a new line, and an output."""

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.columns import exchange
from vlm_finetune.data.layouts.values import Cells, text_of
from vlm_finetune.data.row import Turn


def matches(cells: Cells, settings: DataSettings) -> bool:
    return "instruction" in cells and "question" not in cells and bool(cells.first(["input", "output", "context"]))


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    pieces = [cells.take("instruction"), cells.take(cells.first(["input", "context"]))]
    return exchange(cells, settings, "\n".join(text_of(piece, "instruction") for piece in pieces if piece is not None))

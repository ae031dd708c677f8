"""Reads TRL's `prompt` and `completion` columns, which are lists of turns. Only the completion is trained."""

from dataclasses import replace

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.messages import read_turns
from vlm_finetune.data.layouts.values import text_of, unpacked
from vlm_finetune.data.row import Turn

_TURNS = r"""\{\s*["'](role|content)["']"""


def matches(cells: Cells, settings: DataSettings) -> bool:
    """Return whether the record's `prompt` is a list of turns."""
    return isinstance(unpacked(cells.peek("prompt"), "prompt", _TURNS), list)


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    """Return the prompt's turns, whose answers are only context, followed by the completion."""
    prompt = read_turns(cells.take("prompt"), cells, "prompt")
    turns = [replace(turn, trained=turn.role != "assistant") for turn in prompt]
    completion = unpacked(cells.take("completion"), "completion", _TURNS)
    if isinstance(completion, list):
        return turns + (read_turns(completion, cells, "completion") if completion else [])
    return turns if completion is None else [*turns, Turn.of("assistant", text_of(completion, "completion"))]

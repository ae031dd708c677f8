"""TRL's `prompt` and `completion` as lists of turns. Only the completion is trained."""

from dataclasses import replace

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.messages import read_turns
from vlm_finetune.data.layouts.placing import Draft
from vlm_finetune.data.layouts.values import Cells, text_of, unpacked

_TURNS = r'\{\s*"(role|content)"'


def matches(cells: Cells, settings: DataSettings) -> bool:
    return isinstance(unpacked(cells.peek("prompt"), "prompt", _TURNS), list)


def read(cells: Cells, settings: DataSettings) -> list[Draft]:
    prompt = read_turns(unpacked(cells.take("prompt"), "prompt", _TURNS), "prompt")
    drafts = [replace(draft, trained=draft.role != "assistant") for draft in prompt]
    completion = unpacked(cells.take("completion"), "completion", _TURNS)
    if isinstance(completion, list):
        return drafts + (read_turns(completion, "completion") if completion else [])
    return drafts if completion is None else [*drafts, Draft("assistant", (text_of(completion, "completion"),))]

"""Reads a record with a chosen and a rejected answer. Each side is read as a separate row, by any layout."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import CHATS, IMAGES, QUESTIONS, chosen_names
from vlm_finetune.data.layouts import Reading
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.messages import are_turns
from vlm_finetune.data.layouts.objects import are_objects
from vlm_finetune.data.layouts.unsupported_keys import REASONING, REJECTED, refusal
from vlm_finetune.data.layouts.values import truth_of
from vlm_finetune.data.row import BadRow, Row, Turn

Read = Callable[[dict[str, Any], DataSettings], Reading]

_CHOSEN = re.compile(
    r"(chosen|preferred)(_(response|answer|output|completion|message|conversation|text)s?)?"
    r"|(positive|good|winning)_(response|answer|output|completion)s?|(response|answer)_chosen"
)
_ONE_SIDED = re.compile(rf"(chosen|rejected)_((video|audio|tool|object|page)s?|{'|'.join(REASONING)})")
_CHATS = [name for names in CHATS.values() for name in names]


@dataclass(frozen=True)
class PairKeys:
    """Contains the columns of a preference pair, as the record spells them.

    Without `chosen`, the chosen answer is where any answer would be, as in ms-swift.
    """

    chosen: str | None
    rejected: str | None
    rejected_images: str | None


def pair_keys(fields: dict[str, Any], settings: DataSettings) -> PairKeys | None:
    """Return the columns that make a record a preference pair, or None if it is not a pair."""
    cells = Cells(fields, settings)
    filled = [name for name in cells.names() if cells.peek(name) not in (None, [])]
    named = chosen_names(settings.rejected_column)
    worse = [name for name in filled if name in named or (not named and REJECTED.fullmatch(name))]
    better = cells.first([settings.answer_column, *filter(_CHOSEN.fullmatch, cells.names())])
    if not better:  # without a chosen answer, `rejected: false` is a flag and not an answer
        worse = [name for name in worse if name != "rejected" or truth_of(cells.peek(name)) is None]
    images = next((name for name in worse if "image" in name), None)
    answers = [name for name in worse if name != images]
    if len(answers) > 1:
        raise BadRow(f"it has both {answers[0]} and {answers[1]}. Name one with --rejected-column.")
    found = (name and cells.spelled(name) for name in (better, next(iter(answers), None), images))
    return PairKeys(*found) if worse else None


def read_pair(fields: dict[str, Any], keys: PairKeys, settings: DataSettings, read: Read) -> Reading:
    """Read both sides of a pair with `read`. The result's row is the chosen side, and has the other as `rejected`."""
    if name := next(filter(_ONE_SIDED.fullmatch, Cells(fields, settings).unread()), None):
        raise refusal(f"it has {name}, which is not read", name, "Give each side as a whole conversation")
    pair_columns = [key for key in (keys.chosen, keys.rejected, keys.rejected_images) if key]
    common = {key: value for key, value in fields.items() if key not in pair_columns}
    chosen = _side(common, keys.chosen, fields, settings, read)
    if keys.rejected_images:
        cells = Cells(common, settings)
        column = cells.first([*chosen_names(settings.image_column), *IMAGES])
        if not column:
            raise BadRow(f"it has {keys.rejected_images}, and no column with the chosen side's images.")
        common[cells.spelled(column)] = fields[keys.rejected_images]
    rejected = _side(common, keys.rejected or keys.chosen, fields, settings, read)
    columns = dict.fromkeys([*(name for name in chosen.columns if name in fields), *pair_columns])
    return replace(chosen, row=_paired(chosen.row, rejected.row), columns=(*columns,))


def _side(
    common: dict[str, Any], key: str | None, fields: dict[str, Any], settings: DataSettings, read: Read
) -> Reading:
    """Read one side of a pair, from the columns that both sides share and the answer under `key`."""
    if key is None:
        return read(common, settings)
    cells = Cells(common, settings)
    has_prompt = cells.filled([*_CHATS, *QUESTIONS, *chosen_names(settings.question_column)])
    if are_turns(fields[key]) and not has_prompt:  # each side is a whole conversation
        return read(common | {"messages": fields[key]}, replace(settings, answer_column=None))
    if settings.layout == "auto" and settings.reading_version > 1 and are_objects(fields[key]):
        settings = replace(settings, layout="objects")  # or their pixels would be trained as text
    answer = fields[key].strip() if type(fields[key]) is str else fields[key]  # TRL's plain text starts with a space
    return read(common | {key: answer}, replace(settings, answer_column=key))


def _paired(chosen: Row, rejected: Row) -> Row:
    """Join two rows into a pair. The turns that both begin with are the prompt, whose answers are only context."""
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if side.answer is None or not side.turns[-1].parts:
            raise BadRow(f"it has no {name} answer.")
    if len(chosen.references) != len(rejected.references):
        raise BadRow("its two sides have different numbers of images.")
    pairs = zip(chosen.prompt, rejected.prompt, strict=False)
    fork = next((n for n, (one, other) in enumerate(pairs) if _content(one) != _content(other)), None)
    fork = min(len(chosen.prompt), len(rejected.prompt)) if fork is None else fork
    if any(side.turns[fork].role != "assistant" for side in (chosen, rejected)):
        raise BadRow("its chosen and its rejected answer follow different prompts.")
    return replace(chosen.with_context(fork), rejected=rejected.with_context(fork))


def _content(turn: Turn) -> tuple[object, ...]:
    """Return what must be equal in a turn for both sides to share it. Their images may differ."""
    return turn.role, turn.text, turn.calls

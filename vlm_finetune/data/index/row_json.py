"""Converts a row to the JSON that the index stores, and back."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from vlm_finetune.data.boxes import Boxes
from vlm_finetune.data.row import ImageFile, Part, Reasoning, Row, Text, ToolCall, Tools, Turn, VideoFile

to_json = json.JSONEncoder(check_circular=False, default=vars).encode
"""Works like `json.dumps`, and also writes a `MediaFile` as an object of its fields."""


def row_to_json(row: Row) -> list[Any]:
    """Return the row as JSON values, from which `row_from_json` rebuilds it."""
    rejected = row_to_json(row.rejected) if row.rejected else None
    return [row.location, _turns_to_json(row, asdict), row.accepted, rejected, row.columns, row.group, row.record]


def row_from_json(saved: list[Any]) -> Row:
    """Rebuild a row from what `row_to_json` returned."""
    location, saved_turns, accepted, saved_rejected, columns, group, record = saved
    turns = tuple(Turn(role, tuple(map(part_from_json, parts)), trained) for role, parts, trained in saved_turns)
    rejected = row_from_json(saved_rejected) if saved_rejected else None
    return Row(location, turns, tuple(accepted), rejected=rejected, columns=columns, group=group, record=record)


def turns_without_media(row: Row) -> list[Any]:
    """Return the row's turns as JSON values that name no file: an image or a clip is null, and boxes are their text."""
    return _turns_to_json(row, lambda _: None)


def _turns_to_json(row: Row, media_to_json: Callable[[Any], Any]) -> list[Any]:
    """Return each turn as `[role, parts, trained]`. `media_to_json` converts an image, a clip or boxes."""

    def part_to_json(part: Part) -> Any:
        if isinstance(part, Boxes):
            return media_to_json(part) or part.text
        if isinstance(part, Reasoning):
            return {"reasoning": part.text}
        if isinstance(part, Tools):
            return {"tools": part.text}
        if isinstance(part, ToolCall):
            return {"call": [part.name, part.arguments]}
        return part.text if isinstance(part, Text) else media_to_json(part)

    return [[turn.role, list(map(part_to_json, turn.parts)), turn.trained] for turn in row.turns]


def part_from_json(saved: Any) -> Part:
    """Rebuild one part of a turn. The keys of the saved object tell which kind of part it is."""
    if isinstance(saved, str):
        return Text(saved)
    if "boxes" in saved:
        return Boxes.from_json(saved)
    if "times" in saved:
        stills = map(part_from_json, saved["stills"])
        lists = {"times": saved["times"], "places": map(tuple, saved["places"]), "stills": stills}
        return VideoFile(**saved | {name: tuple(values) for name, values in lists.items()})
    if "tools" in saved:
        return Tools(saved["tools"])
    if "call" in saved:
        return ToolCall(*saved["call"])
    if "reasoning" in saved:
        return Reasoning(saved["reasoning"])
    return ImageFile(**saved)

"""Reads the text and the images in a record's cells."""

import math
import re
from collections.abc import Iterable
from typing import Any

from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.column_names import plain_name

_SURROGATE = re.compile("[\ud800-\udfff]")


class Cells:
    """A record's columns under their plain names. It remembers which ones were read."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.read: list[str] = []
        self._written: dict[str, list[str]] = {}
        for name in fields:
            self._written.setdefault(plain_name(name), []).append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def names(self) -> list[str]:
        return list(self._written)

    def first(self, names: Iterable[str | None]) -> str | None:
        """By name, not by content: an empty answer must not be filled from some other column."""
        return next((plain for name in names if name and (plain := plain_name(name)) in self._written), None)

    def peek(self, name: str | None) -> Any:
        """None for a cell that is missing or empty."""
        filled = [written for written in self._written.get(name or "", ()) if not _is_empty(self.fields[written])]
        if len(filled) > 1:
            raise BadRow(f"its columns {filled[0]!r} and {filled[1]!r} have the same name. Rename one.")
        return self.fields[filled[0]] if filled else None

    def take(self, name: str | None) -> Any:
        if name and name in self:
            self.read += self._written[name]
        return self.peek(name)


def _is_empty(value: Any) -> bool:
    if isinstance(value, exact_json.Number | float):
        return math.isnan(float(value))  # what pandas writes for a missing value
    return value is None or (isinstance(value, str) and not value.strip())


def text_of(value: Any, column: str) -> str:
    """Text as it is, and anything else as JSON writes it."""
    if value is None or isinstance(value, bytes):
        raise BadRow(f"its {column} must be text, not {'null' if value is None else 'bytes'}.")
    text = exact_json.dump(value) if isinstance(value, dict | list | bool) else str(value)
    if broken := _SURROGATE.search(text):
        raise BadRow(f"its {column} holds half of a character ({broken[0]!a}). Remove it.")
    return text


def unpacked(value: Any, column: str, opening: str = r'\{|\[\s*"') -> Any:
    """A list, where a CSV cell holds one as JSON text or Arrow holds one as a column for each key."""
    if isinstance(value, str) and re.match(rf"\s*\[\s*({opening}|\]\s*$)", value):
        try:
            return exact_json.parse(value)
        except BadRow as problem:
            raise BadRow(f"its {column} is {problem}") from problem
    if isinstance(value, dict) and value and all(isinstance(item, list) for item in value.values()):
        return [dict(zip(value, items, strict=False)) for items in zip(*value.values(), strict=False)]
    return value


def images_in(cell: Any, column: str) -> list[str | bytes]:
    cell = unpacked(cell, column, opening="[\"'{]")
    return [image_of(item) for item in (cell if isinstance(cell, list) else [cell]) if not _is_empty(item)]


def image_of(item: Any) -> str | bytes:
    """A path, a URL, a data URI or a file's bytes."""
    if isinstance(item, dict):
        if item.get("type") == "base64" and item.get("data"):
            return f"data:image;base64,{item['data']}"
        item = next((item[key] for key in ("bytes", "path", "url") if item.get(key)), item)
    if not isinstance(item, str | bytes):
        raise BadRow(f"an image must be a path, a URL or a file's bytes, not {exact_json.dump(item)[:80]}.")
    return item if isinstance(item, bytes) else str(item)


def looks_like_image(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and looks_like_image(value[0])
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and (not value["path"] or looks_like_image(value["path"]))
    if isinstance(value, str):
        return value.startswith("data:image/") or value[:2000].partition("?")[0].strip().lower().endswith(
            IMAGE_SUFFIXES
        )
    return False

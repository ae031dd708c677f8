"""Reads the text and the images in a record's cells."""

from typing import Any

from vlm_finetune.data.conversation import BadRow


def text_of(value: Any, column: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float):
        return str(value)
    raise BadRow(f"{column} must be text, not {type(value).__name__}.")


def images_of(fields: dict[str, Any]) -> tuple[str | bytes, ...]:
    cell = fields.get("images") or fields.get("image") or []
    return tuple(_image(item) for item in (cell if isinstance(cell, list) else [cell]))


def _image(item: Any) -> str | bytes:
    if isinstance(item, dict):
        item = item.get("bytes") or item.get("path")
    if not isinstance(item, str | bytes):
        raise BadRow(f"an image must be a path, not {item!r}.")
    return item

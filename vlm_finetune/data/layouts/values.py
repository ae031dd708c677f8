"""Reads text, lists and images from the values of a record's cells."""

import ast
import math
import re
from contextlib import suppress
from typing import Any

from vlm_finetune.data.media.images import is_image_name, is_pdf_name
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json

_SURROGATE = re.compile("[\ud800-\udfff]")
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|JVBERi0)[A-Za-z0-9+/\s]{40}")  # JPEG, PNG, GIF, WebP, PDF
IMAGE_KEYS = ("bytes", "path", "url", "uri", "fileUri", "file_uri", "source", "s3Location", "file_data")


def is_empty(value: Any) -> bool:
    """Return whether a value is null, NaN or blank text."""
    if isinstance(value, exact_json.Number | float):
        return math.isnan(float(value))  # what pandas writes for a missing value
    return value is None or (isinstance(value, str) and not value.strip())


def truth_of(value: Any) -> bool | None:
    """Return True for 1 or true, False for 0 or false, and None for any other value."""
    word = str(value).strip().lower()
    return {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}.get(word)


def text_of(value: Any, column: str) -> str:
    """Return a cell as text. A list, an object or a boolean becomes JSON. Raise BadRow for null or bytes."""
    if value is None or isinstance(value, bytes):
        raise BadRow(f"its {column} must be text, not {'null' if value is None else 'bytes'}.")
    text = exact_json.dump(value) if isinstance(value, dict | list | bool) else str(value)
    if broken := _SURROGATE.search(text):
        raise BadRow(f"its {column} contains half of a character ({broken[0]!a}). Remove it.")
    return text


def parsed(text: str, column: str) -> Any:
    """Parse a cell's text as JSON, or as a Python list or dict, which is how pandas writes one to a CSV file."""
    try:
        return exact_json.parse(text)
    except BadRow as problem:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if len(text) < 10**6:
                value = ast.literal_eval(text)
                # The value must print as the same text, since Python would read NumPy's ['a' 'b'] as ['ab'].
                if "".join(repr(value).split()) == "".join(text.split()):
                    return value
        raise BadRow(f"its {column} is {problem}") from problem


def unpacked(value: Any, column: str, opening: str = r"""\{|\[\s*["']""") -> Any:
    """Return a list that is stored as text in a CSV cell, or as a dict of lists by Arrow. Leave other values alone.

    `opening` is a regular expression for how the first item of a list in text may start.
    """
    if isinstance(value, str) and re.match(rf"\s*\[\s*({opening}|\]\s*$)", value):
        return parsed(value, column)
    if isinstance(value, dict) and value and all(isinstance(item, list) for item in value.values()):
        return [dict(zip(value, items, strict=False)) for items in zip(*value.values(), strict=False)]
    return value


def parsed_if_like(value: Any, start: str) -> Any:
    """Return a text's parsed value if it matches the pattern `start` and parses. Otherwise return it unchanged."""
    if isinstance(value, str) and re.match(rf"\s*(?:{start})", value):
        with suppress(BadRow):
            return parsed(value, "")
    return value


def images_in(cell: Any, column: str) -> list[str | bytes]:
    """Return the images in a cell, which has one image or a list of them."""
    cell = unpacked(cell, column, opening="[\"'{]")
    return [image_of(item) for item in (cell if isinstance(cell, list) else [cell]) if not is_empty(item)]


def image_of(item: Any) -> str | bytes:
    """Return one image as a path, an id, a URL, a data URI or bytes, without any object that wraps it."""
    if isinstance(item, dict):
        if isinstance(item.get("data"), str):
            return f"data:image;base64,{item['data']}"
        if key := next((key for key in IMAGE_KEYS if item.get(key)), None):
            return image_of(item[key])
    if type(item) is not int and not isinstance(item, str | bytes):
        raise BadRow(f"an image must be a path, a URL or a file's bytes, not {exact_json.dump(item)[:80]}.")
    if isinstance(item, str) and _BARE_BASE64.match(item) and not is_image_name(item):
        return f"data:image;base64,{item}"
    return item if isinstance(item, bytes) else str(item)


def looks_like_image(value: Any, or_pdf: bool = False) -> bool:
    """Return whether a value is an embedded image or an image's name, or a list that starts with one.

    The name of a PDF counts only with `or_pdf`, because many rows of text cite the file that they came from.
    """
    if isinstance(value, list):
        return bool(value) and looks_like_image(value[0], or_pdf)
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and (not value["path"] or looks_like_image(value["path"], True))
    if not isinstance(value, str):
        return False
    is_embedded = value.startswith(("data:image/", "data:application/pdf"))
    return is_embedded or (is_image_name(value) and (or_pdf or not is_pdf_name(value)))

"""Reads one record of each form with the layouts, and the others by putting their texts in its place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from vlm_finetune.data.column_names import PREDICTION, plain_name
from vlm_finetune.data.encoding.plain_rows import PlainTurns, plain_turns
from vlm_finetune.data.index.reader import Reader
from vlm_finetune.data.layouts import Reading
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.sources import Record
from vlm_finetune.data.sources.exact_json import Number

_MOST_FORMS = 2000
_LONGEST_FIXED_TEXT = 1000
# What stands in a form for a value that may differ among its records.
_TEXT, _AFTER_TAG, _BEFORE_TAG, _RELATIVE_PATH, _ABSOLUTE_PATH, _NOTE = range(6)
_MARK = "\ufdd0"
_SPELLINGS = ("{}", "<image>\n{}", "{}\n<image>", "{}.jpg", "/{}.jpg", "note {}")
_TAG_LENGTH = len("<image>\n")
_IMAGE_KEYS = dict.fromkeys(("image", "images", "image_path", "file_name"), _RELATIVE_PATH)
_TURN_KEYS = dict.fromkeys(("value", "content", "text"), _TEXT) | _IMAGE_KEYS
_CHAT_KEYS = ("messages", "conversations")
_ROW_KEYS = {
    **dict.fromkeys(("question", "prompt", "query", "instruction", "system"), _TEXT),
    **dict.fromkeys(("answer", "response", "completion", "output", "caption", "text"), _TEXT),
    **dict.fromkeys(("id", "idx", "uuid", "source", "image_id", "question_id"), _NOTE),
    **_IMAGE_KEYS,
}
_PATH = re.compile(r"(?!/data/upload/)[\w/.][\w/.,()+ -]{0,999}\.(?i:jpe?g|png|webp)", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


class _UnusualError(Exception):
    pass


@dataclass(frozen=True)
class Form:
    reading: Reading
    """Of the form itself, with marks for its values."""
    image_root: Path | None
    turns: tuple[tuple[Any, tuple[Any, ...], bool], ...]
    """Plain turns, with a value's number in the place of its mark."""

    def filled(self, values: list[Any]) -> PlainTurns:
        return [
            (role, [values[part] if type(part) is int else part for part in parts], trained)
            for role, parts, trained in self.turns
        ]


class Forms:
    """A form is a record without its prose, its paths and its ids. `_is_prose` rules out all that layouts look for."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._met: set[Any] = set()
        self._known: dict[Any, Form | None] = {}

    def read(self, record: Record) -> tuple[Form, PlainTurns] | None:
        """None leaves the record to the layouts."""
        values: list[Any] = []
        try:
            shape = _shape(record.fields, None, _ROW_KEYS, values)
        except _UnusualError:
            return None
        if (form := self._known.get(shape)) is not None:
            return form, form.filled(values)
        if len(self._met) >= _MOST_FORMS:
            self._met.clear()
            self._known.clear()
        if shape in self._met and shape not in self._known:  # a form that comes once is not worth learning
            self._known[shape] = self._learnt(shape, record, values)
        self._met.add(shape)
        return None

    def _learnt(self, shape: Any, record: Record, values: list[Any]) -> Form | None:
        numbers: dict[Any, int] = {}
        fields = _marked(shape, count(), numbers)
        (marked, reading), *others = self._reader.entries(Record(record.location, fields))
        if others or not isinstance(reading, Reading) or (turns := plain_turns(reading.row)) is None:
            return None
        # Options, a history and a prediction are compared with the texts.
        if not {*reading.columns} <= {*_ROW_KEYS, *_CHAT_KEYS} or PREDICTION in map(plain_name, fields):
            return None
        numbered = tuple((role, tuple(numbers.get(part, part) for part in parts), own) for role, parts, own in turns)
        if ascii(_MARK)[1:-1] in ascii(numbered):  # a value was changed, or became part of another
            return None
        form = Form(reading, marked.image_root, numbered)
        (_, real), *others = self._reader.entries(record)
        is_same = not others and isinstance(real, Reading) and plain_turns(real.row) == form.filled(values)
        return form if is_same else None


def _shape(value: Any, kind: int | None, keys: dict[str, int], values: list[Any]) -> Any:
    """`kind` is what the value's key says that it is, and `keys` says that for the objects in it."""
    own = type(value)
    if own is str:
        if kind == _RELATIVE_PATH and _PATH.fullmatch(value):
            values.append((value,))
            return _ABSOLUTE_PATH if value[0] == "/" else _RELATIVE_PATH
        if kind in (_TEXT, _NOTE):
            text = value
            if kind == _TEXT and value.startswith("<image>\n"):
                kind, text = _AFTER_TAG, value[_TAG_LENGTH:]
            elif kind == _TEXT and value.endswith("\n<image>"):
                kind, text = _BEFORE_TAG, value[:-_TAG_LENGTH]
            if _is_prose(text) and not is_image_name(value):
                values.append(text)
                return kind
        if len(value) > _LONGEST_FIXED_TEXT or _MARK in value:
            raise _UnusualError
        return value
    if own is dict:
        shape: list[Any] = [dict]
        for key, item in value.items():
            inner = keys if keys is not _ROW_KEYS else _TURN_KEYS if key in _CHAT_KEYS else {}
            shape += key, _shape(item, keys.get(key), inner, values)
        return tuple(shape)
    if own is list:
        return list, *[_shape(item, kind if kind == _RELATIVE_PATH else None, keys, values) for item in value]
    if kind == _NOTE and (own is int or (own is Number and value.isdecimal())):
        values.append(value)
        return _NOTE
    if own in (Number, int, bool, type(None)):
        return own, value
    raise _UnusualError


def _is_prose(text: str) -> bool:
    """No tag, no JSON, no embedded file, and nothing to strip."""
    if not text or text.strip() != text or text.startswith(("[", "{", "data:")) or "<" in text or "gt_parse" in text:
        return False
    return text.isascii() or not _SURROGATE.search(text)


def _marked(shape: Any, counter: Iterator[int], numbers: dict[Any, int]) -> Any:
    """A record of this shape. `numbers` gets the part that each of its marks should become."""
    if isinstance(shape, int):
        mark = _MARK + chr(0xF0000 + (number := next(counter)) % 0x20000)
        spelled = _SPELLINGS[shape].format(mark)
        if shape != _NOTE:
            numbers[(spelled,) if shape in (_RELATIVE_PATH, _ABSOLUTE_PATH) else mark] = number
        return spelled
    if isinstance(shape, str):
        return shape
    kind, *items = shape
    if kind is dict:
        return {key: _marked(item, counter, numbers) for key, item in zip(items[::2], items[1::2], strict=True)}
    return [_marked(item, counter, numbers) for item in items] if kind is list else items[0]

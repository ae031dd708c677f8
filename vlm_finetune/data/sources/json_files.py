"""Reads JSON Lines and JSON files with Python's parser, because `datasets` would change the types of values."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ANSWERS, CAPTIONS, CHATS, IMAGES, QUESTIONS, plain_name
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json, text
from vlm_finetune.data.sources.base import Record
from vlm_finetune.data.sources.coco import coco_records
from vlm_finetune.data.sources.label_studio import is_task
from vlm_finetune.utils.errors import UserError

MAX_DOCUMENT_BYTES = 10**9
_BLOCK = 1 << 16
_SPACE = re.compile(r"\s*")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "annotations", "questions")
_COLUMNS = {*IMAGES, *QUESTIONS, *ANSWERS, *CAPTIONS}
_ROW_KEYS = {*IMAGES, *QUESTIONS, *(name for names in CHATS.values() for name in names)}
_NOT_AN_OBJECT = "not a JSON object. Each row is one {...}."


def read_json(path: Path, settings: DataSettings) -> Iterator[Record]:
    """Yield the records of a JSON or JSON Lines file.

    The content decides the format, because people use .json and .jsonl for both.
    """
    with text.open_text(path) as file:
        start = file.read(_BLOCK).lstrip()
    first_line, _, rest = start.partition("\n")
    if re.match(r"\[\s*[{\]]", start) and not (first_line.rstrip().endswith("}]") and rest.strip()):
        return _array(path)
    if path.suffix.lower() == ".json" and not (first_line.rstrip().endswith("}") and rest.strip()):
        return _document(path, settings)
    return _lines(path)


def _lines(path: Path) -> Iterator[Record]:
    """Yield a record for each line of a JSON Lines file."""
    for number, line in enumerate(text.lines(path), 1):
        line = line.removeprefix("\ufeff").rstrip()  # concatenated files keep their byte order marks
        if line:
            try:
                value = exact_json.parse(line)
                yield Record(f"{path}:{number}", value if isinstance(value, dict) else BadRow(_NOT_AN_OBJECT))
            except BadRow as problem:
                yield Record(f"{path}:{number}", BadRow(f"{problem} Each line must contain one whole object."))


def _record(location: str, value: Any) -> Record:
    """Return a record of a parsed value. It is a bad row if the value is not an object or is nested too deeply."""
    try:
        return Record(location, exact_json.within_nesting(value) if isinstance(value, dict) else BadRow(_NOT_AN_OBJECT))
    except BadRow as problem:
        return Record(location, problem)


def _array(path: Path) -> Iterator[Record]:
    """Yield the items of a JSON array one by one, without loading the whole file."""
    with text.open_text(path) as file:
        stream = _Stream(path, file)
        stream.take("[")
        number = previous_line = 0
        while stream.peek() != "]":
            number, line = number + 1, stream.line
            location = f"{path}:{line}" if line != previous_line else f"{path}:{line} (row {number})"
            yield _record(location, stream.value())
            previous_line = line
            if stream.peek() != "]":
                stream.take(",")
        stream.take("]")
        if stream.peek():
            raise UserError(f"{path}:{stream.line}: not valid JSON: there is more after the closing ].")


def _document(path: Path, settings: DataSettings) -> Iterator[Record]:
    """Yield the records of a file that is one JSON object, which is loaded whole.

    The object may contain COCO's tables, rows under one key, rows under their ids, columns, or a single row.
    """
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{path} is one JSON object over the limit of 1 GB. Save its rows as JSON Lines.")
    with text.open_text(path) as file:
        stream = _Stream(path, file, limit=MAX_DOCUMENT_BYTES)
        records = []
        while stream.peek():
            records.append((f"{path}:{stream.line}", stream.value()))
    whole = records[0][1] if len(records) == 1 and isinstance(records[0][1], dict) else {}
    whole = next((whole[key] for key in _WRAPPERS if isinstance(whole.get(key), dict) and _is_keyed(whole[key])), whole)
    if isinstance(whole.get("images"), list) and isinstance(whole.get("annotations"), list):
        yield from coco_records(path, whole, settings)
    elif rows := _listed_rows(whole):
        yield from (_record(f"{path} row {number}", row) for number, row in enumerate(rows, 1))
    elif _is_keyed(whole):
        yield from (_record(f"{path} row {key}", _with_key(key, row)) for key, row in whole.items())
    else:
        yield from (_record(*record) for record in records)


def _listed_rows(whole: dict[str, Any]) -> list[Any] | None:
    """Return the rows that an object lists, or None if it lists none.

    They may be under a usual key, in its only list of rows, or in a form of pandas' `to_json` or `to_dict`.
    """
    if is_task(whole):
        return None
    rows = next((whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)), None)
    names = whole.get("columns")
    if rows and isinstance(names, list):
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in rows]
    known = set(map(plain_name, whole)) & _COLUMNS
    if rows or set(map(plain_name, whole)) & {name for names in CHATS.values() for name in names}:
        return rows
    if len(known) < 2:
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        return lists[0] if len(lists) == 1 and not known and set(map(plain_name, lists[0][0])) & _ROW_KEYS else None
    columns = list(whole.values())
    if all(isinstance(value, dict) and value.keys() == columns[0].keys() for value in columns):
        columns = [[value[key] for key in columns[0]] for value in columns]
    if all(isinstance(value, list) and len(value) == len(columns[0]) for value in columns):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_keyed(whole: dict[str, Any]) -> bool:
    """Return whether an object's keys are ids or image names, with one row under each."""
    if not whole or set(map(plain_name, whole)) & {*_COLUMNS, "data", "body", "request"}:
        return False
    return all(map(is_image_name, whole)) or all(isinstance(row, dict) for row in whole.values())


def _with_key(key: str, row: Any) -> Any:
    """Return a row with the key that it stood under, as its `image` or its `id`."""
    if not isinstance(row, dict):
        return {"image": key, "caption": row}
    is_its_image = is_image_name(key) and not set(map(plain_name, row)) & set(IMAGES)
    return {"image" if is_its_image else "id": key} | row


class _Stream:
    """Parses a JSON file one value at a time, and keeps the current line number for messages."""

    def __init__(self, path: Path, file: TextIO, limit: int | None = None) -> None:
        self._path, self._file, self._limit = path, file, limit or text.MAX_ROW_CHARACTERS
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Return the next character that is not white space, or an empty string at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> None:
        """Move past the next character. Raise UserError if it is not the expected one."""
        found = self.peek()
        if found != character:
            cause = f"expected {character!r} before {found!r}" if found else "the file ends before the closing ]"
            raise UserError(f"{self._path}:{self.line}: not valid JSON: {cause}.")
        self._at += 1

    def value(self) -> Any:
        """Parse and return the next value, reading more of the file until the value is complete."""
        while True:
            try:
                value, end = exact_json.DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._at > self._limit:
                    raise text.too_long(self._path, self.line) from error
                if not (cut_short and self._read_more()):
                    self._advance(error.pos)
                    cause = error.msg.removesuffix(" at")
                    raise UserError(f"{self._path}:{self.line}: not valid JSON: {cause}.") from error
            except (BadRow, RecursionError) as error:
                cause = str(error) if isinstance(error, BadRow) else exact_json.TOO_DEEP
                raise UserError(f"{self._path}:{self.line}: {cause}") from error
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        """Move to a position in the buffer, and count the lines on the way."""
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Add more of the file to the buffer. Return False at the end of the file."""
        buffered = len(self._text) - self._at
        wanted = max(_BLOCK, 3 * buffered)  # the buffer grows fast, since a long value is parsed again each time
        more = self._file.read(max(min(wanted, self._limit + 1 - buffered), 1))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

"""JSON Lines and JSON arrays, a row at a time, with the standard parser: `datasets` would retype the text."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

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


def read_json(path: Path) -> Iterator[Record]:
    """By content, since .json and .jsonl are each used for the other."""
    with text.open_text(path) as file:
        start = file.read(_BLOCK).lstrip()
    first_line, _, rest = start.partition("\n")
    if re.match(r"\[\s*[{\]]", start) and not (first_line.rstrip().endswith("}]") and rest.strip()):
        return _array(path)
    if path.suffix.lower() == ".json" and not (first_line.rstrip().endswith("}") and rest.strip()):
        return _document(path)
    return _lines(path)


def _lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(text.lines(path), 1):
        if line := line.removeprefix("\ufeff").rstrip():  # files that were joined keep their marks
            try:
                value = exact_json.parse(line)
                yield Record(f"{path}:{number}", value if isinstance(value, dict) else BadRow(_NOT_AN_OBJECT))
            except BadRow as problem:
                yield Record(f"{path}:{number}", BadRow(f"{problem} Each line holds one whole object."))


def _record(location: str, value: Any) -> Record:
    try:
        return Record(location, exact_json.within_nesting(value) if isinstance(value, dict) else BadRow(_NOT_AN_OBJECT))
    except BadRow as problem:
        return Record(location, problem)


def _array(path: Path) -> Iterator[Record]:
    with text.open_text(path) as file:
        stream = _Stream(path, file)
        stream.take("[")
        number = previous_line = 0
        while stream.peek() != "]":
            number, line = number + 1, stream.line
            place = f"{path}:{line}" if line != previous_line else f"{path}:{line} (row {number})"
            yield _record(place, stream.value())
            previous_line = line
            if stream.peek() != "]":
                stream.take(",")
        stream.take("]")
        if stream.peek():
            raise UserError(f"{path}:{stream.line}: not valid JSON: there is more after the closing ].")


def _document(path: Path) -> Iterator[Record]:
    """One object: COCO's tables, rows under one key or under their ids, columns, or a single row. It is read whole."""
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
        yield from coco_records(path, whole)
    elif rows := _listed_rows(whole):
        yield from (_record(f"{path} row {number}", row) for number, row in enumerate(rows, 1))
    elif _is_keyed(whole):
        yield from (_record(f"{path} row {key}", _with_key(key, row)) for key, row in whole.items())
    else:
        yield from (_record(*record) for record in records)


def _listed_rows(whole: dict[str, Any]) -> list[Any] | None:
    """Under a usual key, as the only list of rows, or in the forms of pandas' to_json and to_dict."""
    if is_task(whole):
        return None
    rows = next((whole[key] for key in _WRAPPERS if isinstance(whole.get(key), list)), None)
    if rows and isinstance(names := whole.get("columns"), list):
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in rows]
    known = set(map(plain_name, whole)) & _COLUMNS
    if rows or set(map(plain_name, whole)) & {name for names in CHATS.values() for name in names}:
        return rows
    if len(known) < 2:
        lists = [each for each in whole.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        return lists[0] if len(lists) == 1 and not known and set(map(plain_name, lists[0][0])) & _ROW_KEYS else None
    columns = list(whole.values())
    if all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns):
        columns = [[each[key] for key in columns[0]] for each in columns]
    if all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_keyed(whole: dict[str, Any]) -> bool:
    if not whole or set(map(plain_name, whole)) & {*_COLUMNS, "data", "body", "request"}:
        return False
    return all(map(is_image_name, whole)) or all(isinstance(row, dict) for row in whole.values())


def _with_key(key: str, row: Any) -> Any:
    if not isinstance(row, dict):
        return {"image": key, "caption": row}
    is_its_image = is_image_name(key) and not set(map(plain_name, row)) & set(IMAGES)
    return {"image" if is_its_image else "id": key} | row


class _Stream:
    """Hands the standard parser one value at a time, and counts lines."""

    def __init__(self, path: Path, file: TextIO, limit: int | None = None) -> None:
        self._path, self._file, self._limit = path, file, limit or text.MAX_ROW_CHARACTERS
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> None:
        if (found := self.peek()) != character:
            cause = f"expected {character!r} before {found!r}" if found else "the file ends before the closing ]"
            raise UserError(f"{self._path}:{self.line}: not valid JSON: {cause}.")
        self._at += 1

    def value(self) -> Any:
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
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if more := self._file.read(max(min(max(_BLOCK, 3 * held), self._limit + 1 - held), 1)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

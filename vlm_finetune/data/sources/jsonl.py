"""JSON Lines, read with the standard parser: `datasets` would retype the text."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vlm_finetune.data.conversation import BadRow
from vlm_finetune.data.sources.base import Record, Source, file_stamp, select
from vlm_finetune.errors import UserError


def open_jsonl(path: Path, split: str) -> Source:
    chosen = select(split, sum(1 for _ in _lines(path)))

    def records() -> Iterator[Record]:
        for number, line in islice(_lines(path), chosen.start, max(chosen.start, chosen.stop)):
            yield Record(f"{path}:{number}", _parse(line))

    identity = [str(path), str(path.resolve()), file_stamp(path), chosen.start, chosen.stop]
    return Source(str(path), records, len(chosen), path.absolute().parent, identity)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _parse(line: str) -> dict[str, object] | BadRow:
    try:
        fields = json.loads(line, parse_float=str, parse_int=str)  # an answer of 1.50 stays 1.50
    except json.JSONDecodeError as error:
        return BadRow(f"not valid JSON: {error.msg} at column {error.colno}. Each line holds one whole object.")
    return fields if isinstance(fields, dict) else BadRow("not a JSON object. Each line holds one {...}.")

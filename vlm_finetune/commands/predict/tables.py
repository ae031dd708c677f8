"""Predictions as CSV or Parquet. They are collected as JSON lines in a hidden file, from which the table is made."""

import csv
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.formulas import as_text_cell
from vlm_finetune.utils.files import PARTIAL_SUFFIX, write_atomically
from vlm_finetune.utils.ownership import file_digest

SUFFIXES = (".csv", ".parquet")
_GROUP_ROWS = 10_000
_TEXT, _TEXTS, _WHOLE, _REAL = pyarrow.string(), pyarrow.list_(pyarrow.string()), pyarrow.int64(), pyarrow.float64()
_SHORT = pyarrow.int32()
"""Stands for a whole number that a float holds too."""
Columns = dict[str, pyarrow.DataType]


class Table:
    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, path.with_name(f".{path.name}.lines")
        self._digests = path.with_name(f".{path.name}.written")

    def is_as_written(self) -> bool:
        """False for a file that `write` did not make, or that was changed since."""
        return self._digests.exists() and file_digest(self.path) in self._digests.read_text().split()

    def write(self, last: list[str]) -> None:
        """The columns named in `last` stand at the end."""
        types: dict[str, set[pyarrow.DataType]] = {}
        for row in self._rows():
            for name, value in row.items():
                types.setdefault(name, set()).update(() if value is None else [_type_of(value)])
        columns = {name: _common(types[name]) for name in sorted(types, key=lambda name: name in last)}
        partial = self.path.with_name(f".{self.path.name}{PARTIAL_SUFFIX}")
        try:
            (self._write_csv if self.path.suffix.lower() == ".csv" else self._write_parquet)(partial, columns)
            # Both, since a kill may leave either.
            known = [file_digest(path) for path in (self.path, partial) if path.exists()]
            write_atomically(self._digests, "\n".join(known).encode())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _rows(self) -> Iterator[dict[str, Any]]:
        with self.lines.open("rb") as lines:
            yield from (exact_json.parse(line.decode()) for line in lines if line.endswith(b"\n"))

    def _write_csv(self, path: Path, columns: Columns) -> None:
        # Excel takes a file for UTF-8 only by its BOM. Without quotes, it may start a new cell at a semicolon.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(as_text_cell(_text(name)) for name in columns)
            writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in self._rows())

    def _write_parquet(self, path: Path, columns: Columns) -> None:
        schema, rows = pyarrow.schema((_text(name), kind) for name, kind in columns.items()), self._rows()
        with parquet.ParquetWriter(path, schema) as writer:
            while group := list(islice(rows, _GROUP_ROWS)):
                cells = [[_parquet_cell(row.get(name), kind) for row in group] for name, kind in columns.items()]
                writer.write_table(pyarrow.table(cells, schema=schema))


def _type_of(value: Any) -> pyarrow.DataType:
    """A number that its type would change, such as 1.50, counts as text."""
    if isinstance(value, exact_json.Number):
        if len(value) < 19 and value.removeprefix("-").isdecimal():
            return _SHORT if abs(int(value)) <= 2**53 else _WHOLE
        return _REAL if value == "NaN" or repr(float(value)) == value else _TEXT
    if isinstance(value, list) and all(type(item) is str for item in value):
        return _TEXTS
    return pyarrow.bool_() if isinstance(value, bool) else _TEXT


def _common(types: set[pyarrow.DataType]) -> pyarrow.DataType:
    if types and types <= {_SHORT, _WHOLE}:
        return _WHOLE
    return next(iter(types)) if len(types) == 1 else _REAL if types == {_SHORT, _REAL} else _TEXT


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else exact_json.dump(value)).encode(errors="backslashreplace").decode()


def _csv_cell(value: Any) -> str | Decimal:
    if isinstance(value, exact_json.Number):
        return "" if value == "NaN" else Decimal(value)
    return "" if value is None else as_text_cell(_text(value))


def _parquet_cell(value: Any, kind: pyarrow.DataType) -> Any:
    if value is None:
        return None
    if kind == _TEXTS:
        return list(map(_text, value))
    return _text(value) if kind == _TEXT else {_WHOLE: int, _REAL: float}.get(kind, bool)(value)

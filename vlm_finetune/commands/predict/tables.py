"""Writes predictions as a CSV or Parquet table.

A table cannot be appended to safely, so the predictions are collected as JSON lines in a hidden file. The table is then
made from that file.
"""

import csv
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.delimited import as_text_cell
from vlm_finetune.utils.files import PARTIAL_SUFFIX, write_atomically
from vlm_finetune.utils.ownership import file_digest

SUFFIXES = (".csv", ".parquet")
_GROUP_ROWS = 10_000
_TEXT, _TEXTS, _INTEGER, _FLOAT = pyarrow.string(), pyarrow.list_(pyarrow.string()), pyarrow.int64(), pyarrow.float64()
_SMALL_INTEGER = pyarrow.int32()
"""Marks an integer that a float can represent exactly, so that it can share a column with floats."""
Columns = dict[str, pyarrow.DataType]


class Table:
    """Represents a CSV or Parquet file, with the hidden file of JSON lines (`lines`) from which it is made."""

    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, path.with_name(f".{path.name}.lines")
        self._digests = path.with_name(f".{path.name}.written")

    def is_as_written(self) -> bool:
        """Return True if `write` made the table, and nobody has changed it since."""
        return self._digests.exists() and file_digest(self.path) in self._digests.read_text().split()

    def write(self, last: list[str]) -> None:
        """Write the table from all complete lines, in place of the old one. The columns named in `last` come last."""
        types: dict[str, set[pyarrow.DataType]] = {}
        for row in self._rows():
            for name, value in row.items():
                types.setdefault(name, set()).update(() if value is None else [_type_of(value)])
        columns = {name: _common_type(types[name]) for name in sorted(types, key=lambda name: name in last)}
        temporary = self.path.with_name(f".{self.path.name}{PARTIAL_SUFFIX}")
        try:
            if self.path.suffix.lower() == ".csv":
                self._write_csv(temporary, columns)
            else:
                self._write_parquet(temporary, columns)
            # The digests of the old and the new file are both recorded, because a kill may leave either in place.
            known = [file_digest(path) for path in (self.path, temporary) if path.exists()]
            write_atomically(self._digests, "\n".join(known).encode())
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)

    def _rows(self) -> Iterator[dict[str, Any]]:
        """Yield the collected rows. A last line that a kill left incomplete is skipped."""
        with self.lines.open("rb") as lines:
            yield from (exact_json.parse(line.decode()) for line in lines if line.endswith(b"\n"))

    def _write_csv(self, path: Path, columns: Columns) -> None:
        # Excel reads UTF-8 only after a byte order mark. Without quotes, it may start a new cell at a semicolon.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(as_text_cell(_text(name)) for name in columns)
            writer.writerows([_csv_cell(row.get(name)) for name in columns] for row in self._rows())

    def _write_parquet(self, path: Path, columns: Columns) -> None:
        """Write the rows as Parquet, one row group at a time, so that they need not all fit in memory."""
        schema, rows = pyarrow.schema((_text(name), column_type) for name, column_type in columns.items()), self._rows()
        with parquet.ParquetWriter(path, schema) as writer:
            while group := list(islice(rows, _GROUP_ROWS)):
                cells = [
                    [_parquet_cell(row.get(name), column_type) for row in group]
                    for name, column_type in columns.items()
                ]
                writer.write_table(pyarrow.table(cells, schema=schema))


def _type_of(value: Any) -> pyarrow.DataType:
    """Return the column type for one JSON value. A number that would change in a number column, like 1.50, is text."""
    if isinstance(value, exact_json.Number):
        if len(value) < 19 and value.removeprefix("-").isdecimal():
            return _SMALL_INTEGER if abs(int(value)) <= 2**53 else _INTEGER
        return _FLOAT if value == "NaN" or repr(float(value)) == value else _TEXT
    if isinstance(value, list) and all(type(item) is str for item in value):
        return _TEXTS
    return pyarrow.bool_() if isinstance(value, bool) else _TEXT


def _common_type(types: set[pyarrow.DataType]) -> pyarrow.DataType:
    """Return the type for a column whose values have these types. Text is the fallback."""
    if types and types <= {_SMALL_INTEGER, _INTEGER}:
        return _INTEGER
    if len(types) == 1:
        return next(iter(types))
    return _FLOAT if types == {_SMALL_INTEGER, _FLOAT} else _TEXT


def _text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON. Characters that UTF-8 cannot encode are escaped."""
    return (value if isinstance(value, str) else exact_json.dump(value)).encode(errors="backslashreplace").decode()


def _csv_cell(value: Any) -> str | Decimal:
    """Convert a JSON value to a CSV cell. A spreadsheet will not run the cell's text as a formula."""
    if isinstance(value, exact_json.Number):
        return "" if value == "NaN" else Decimal(value)
    return "" if value is None else as_text_cell(_text(value))


def _parquet_cell(value: Any, column_type: pyarrow.DataType) -> Any:
    """Convert a JSON value to the Python type that its Parquet column takes."""
    if value is None:
        return None
    if column_type == _TEXTS:
        return list(map(_text, value))
    if column_type == _TEXT:
        return _text(value)
    convert = {_INTEGER: int, _FLOAT: float}.get(column_type, bool)
    return convert(value)

"""Records how a scan read the data, so that the plan can show each guess, and checks the user's column flags."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.column_names import IMAGE_ROOT, chosen_columns, chosen_names, plain_name
from vlm_finetune.data.index.image_finder import MediaFinder, find_images
from vlm_finetune.data.index.reading import Reader
from vlm_finetune.data.index.row_index import RowIndex
from vlm_finetune.data.index.unread_columns import SAMPLED_ROWS, Example, SplitColumns, unread_task
from vlm_finetune.data.layouts import Reading
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import Record
from vlm_finetune.utils.errors import UserError, suggestion

_LISTED = 30
_MOST_KEYS = 1000


class Recognition:
    """Collects the layouts, columns and image roots that a scan meets, for the index's summary."""

    def __init__(self, reader: Reader, finder: MediaFinder) -> None:
        self._reader, self._finder = reader, finder
        self._examples: list[Example] = []
        self._tried = 0
        self._split_columns = SplitColumns()
        self._rows: Counter[str] = Counter()
        self._read: dict[str, dict[str, None]] = {}
        self._columns: dict[str, None] = {}
        self._ignored: dict[str, None] = {}
        self._nested = [name for name in chosen_columns(reader.settings) if "." in name]
        self._roots: dict[str, None] = {}
        self._unused_predictions = 0

    def see(self, record: Record, reading: Reading | BadRow) -> None:
        """Take note of one record and of how it was read."""
        if isinstance(record.fields, dict) and len(self._columns) < _MOST_KEYS:
            self._columns.update(dict.fromkeys(record.fields))
            if self._nested:
                cells = Cells.of_row(record.fields, self._reader.settings)
                self._columns.update(dict.fromkeys(name for name in self._nested if name in cells))
        if record.image_root and len(self._roots) < _LISTED:
            self._roots[str(record.image_root)] = None
        if isinstance(reading, Reading):
            self._rows[reading.layout] += 1
            self._read.setdefault(reading.layout, {}).update(dict.fromkeys(reading.columns))
            if len(self._ignored) < _MOST_KEYS:
                self._ignored.update(dict.fromkeys(reading.ignored))
            self._unused_predictions += reading.unused_prediction
            if not reading.unread or self._reader.settings.reading_version < 2:
                return
            self._split_columns.see(reading.unread)
            if self._tried < SAMPLED_ROWS:
                self._tried += 1
                with suppress(BadRow):  # the scan reports it
                    row = find_images(record, reading, self._finder)
                    self._examples.append(Example.of(row, reading.unread, self._reader.settings))

    def summary(self) -> dict[str, Any]:
        """Return what has been seen as JSON values. Call this after all records have been read."""
        read = {name for names in self._read.values() for name in names}
        never_read = [name for name in self._columns if name not in read]
        unread = [name for name in dict.fromkeys([*never_read, *self._ignored]) if name != IMAGE_ROOT]
        group_column = plain_name(self._reader.settings.group_column or "")
        counts = self._reader.source.transform_counts
        return {
            **({"transform": asdict(counts)} if counts else {}),
            "source": self._reader.source.name,
            "format": self._reader.source.kind,
            "layouts": {name: {"rows": rows, "columns": list(self._read[name])} for name, rows in self._rows.items()},
            "columns": list(self._columns),
            "unread_columns": [name for name in unread if not group_column or plain_name(name) != group_column],
            "unread_task": self._split_columns.found() or unread_task(self._examples, self._reader.settings),
            "image_roots": list(self._roots),
            "unused_predictions": self._unused_predictions,
        }


def require_group_column(indexes: Sequence[RowIndex], settings: DataSettings) -> None:
    """Raise UserError if no row has a value in --group-column. In a mix, one dataset with values is enough.

    `indexes` has the index of --dataset, and then that of each --mix.
    """
    chosen = [component.data.group_column for component in mix_components(settings)]
    for column in dict.fromkeys(filter(None, chosen)):
        readers = [index for index, name in zip(indexes, chosen, strict=False) if name == column]
        if not readers or any(len(index.rows_without_group()) < len(index) for index in readers):
            continue
        source, names = readers[0].summary["source"], readers[0].summary["columns"]
        if plain_name(column) in map(plain_name, names):
            raise UserError(f"--group-column: {column} is empty in every row of {source}. Fill it, or name another.")
        raise UserError(f"--group-column: {source} has no column {column}. {suggestion(column, names)}")


def require_chosen_columns(reader: Reader, columns: list[str]) -> None:
    """Raise UserError if a column flag names a column that no record has.

    Some records may lack such a column. If all of them do, the name is mistyped.
    """
    settings, present = reader.settings, set(map(plain_name, columns))
    chosen = [("--image-column", name) for name in chosen_names(settings.image_column)]
    if plain_name(settings.question_column or "") not in present:
        chosen += [("--question-column", name) for name in chosen_names(settings.question_column)]
    chosen += [("--answer-column", settings.answer_column or "")]
    for flag, name in chosen:
        if name and columns and plain_name(name) not in present:
            raise UserError(f"{flag}: {reader.source.name} has no column {name}. {suggestion(name, columns)}")

"""Turns a source's records into rows, with what only the whole source can show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import IMAGE_ROOT, plain_name
from vlm_finetune.data.index.image_finder import guess_root, is_relative
from vlm_finetune.data.layouts import Reading, divided
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.requirements import RowRequirements
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import Record, Source
from vlm_finetune.utils.errors import UserError

PROBED_IMAGES = 50


@dataclass
class Reader:
    """Turns a source's records into rows.

    It also works out what only the whole source can show: the image root, and how to read ambiguous values.
    """

    source: Source
    settings: DataSettings
    given_root: Path | None = None
    """The image root that the user gave for this dataset, if any."""
    for_training: bool = True
    """False for prediction, where a record gives one row and its `prediction` is not taken as its answer."""
    purpose: RowRequirements = field(default_factory=RowRequirements)

    @cached_property
    def image_root(self) -> Path | None:
        """The folder where the source's relative image paths start, guessed from its first images.

        One folder serves the whole source, so that a missing image is never taken from some other folder.
        """
        if self.given_root:
            return self.given_root
        readings = ((record, reading) for record in self.source.records() for _, reading in self._read(record))
        images = (
            image.source if not _stated_root(record) else b""
            for record, reading in readings
            if isinstance(reading, Reading)
            for image in reading.row.references
        )
        paths = [str(image) for image in islice(images, PROBED_IMAGES) if is_relative(image)]
        return guess_root(paths, self.source.image_roots) if paths else None

    @cached_property
    def _agreed(self) -> dict[str, set[str]]:
        """For each topic, the interpretations that fit every record. See `Agree`.

        This takes a pass over the whole source, so it is computed only when a record is ambiguous.
        """
        agreed: dict[str, set[str]] = {}

        def note(topic: str, forms: set[str]) -> set[str]:
            agreed[topic] = agreed.get(topic, forms) & forms
            return set(forms)

        for record in (self.source.whole or self.source).records():
            list(self._read(record, note))
        return agreed

    def _agree(self, topic: str, forms: set[str]) -> set[str]:
        """Return those of one record's interpretations that also fit all other records."""
        return forms and forms & self._agreed.get(topic, forms)

    def entries(self, record: Record) -> Iterator[tuple[Record, Reading | BadRow]]:
        """Yield each row that a record stands for, or why it is bad, together with its part of the record.

        That part has an image root if the row has a relative path.
        """
        for part, reading in self._read(record):
            if isinstance(reading, Reading) and any(is_relative(media.source) for media in reading.row.references):
                folder, stated = self.source.image_roots[0], _stated_root(part)
                root = self.given_root or (folder / stated if stated else self.image_root or folder)
                part = replace(part, image_root=root)
            yield part, reading

    def group_of(self, record: Record) -> str | None:
        """Return the record's value in --group-column as text, or None if the cell is missing or empty."""
        column = self.settings.group_column
        if not column or not isinstance(record.fields, dict):
            return None
        try:
            value = Cells.of_row(record.fields, self.settings).peek(plain_name(column))
        except BadRow as problem:
            raise UserError(f"--group-column {column} cannot be read in {record.location}: {problem}") from problem
        if value is None:
            return None
        # pandas writes the id 7 as 7.0 in a column that has empty cells.
        return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())

    def _read(self, record: Record, agree: Agree | None = None) -> Iterator[tuple[Record, Reading | BadRow]]:
        """Split a record into its parts, and yield each part with its reading or its problem."""
        try:
            if isinstance(record.fields, BadRow):
                raise record.fields
            rows = divided(record.fields, self.settings)
        except BadRow as problem:
            yield record, problem
            return
        is_whole = len(rows) == 1 or not (self.for_training or self.settings.one_row_per_question)
        for number, fields in enumerate(rows[:1] if is_whole else rows, 1):
            part = record if is_whole else Record(f"{record.location} (part {number})", fields)
            try:
                yield part, self.purpose.read(fields, self.settings, self.for_training, agree or self._agree)
            except BadRow as problem:
                yield part, problem


def _stated_root(record: Record) -> str | None:
    """Return the record's `image_root` column, if it has one."""
    root = record.fields.get(IMAGE_ROOT) if isinstance(record.fields, dict) else None
    return root if isinstance(root, str) else None

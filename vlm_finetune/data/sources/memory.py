"""Writes rows that were given in Python to the cache, where they are read like any file. See also `kept_rows`."""

import hashlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import pandas
from PIL import Image

from vlm_finetune.data.column_names import IMAGE_ROOT
from vlm_finetune.data.media.images import content_digest, is_image_name, suffix_of
from vlm_finetune.data.media.videos import is_video_name
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.arrow import dataset_source
from vlm_finetune.data.sources.python_values import ValueConverter, appearance
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import cache_root, write_atomically
from vlm_finetune.utils.kept_rows import IMAGE_PREFIX, IMAGES, ROWS

REPEATED_READS = 500
"""The fewest reads that test a `with_transform` for randomness. They miss a 2% chance of change once in 24,000 runs."""


def as_dataset(rows: Any, cache_dir: str | None) -> str:
    """Return the value of --dataset for a path, a Hub id, a Dataset, a DatasetDict, a DataFrame or a list."""
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    cache, has_splits = cache_root(cache_dir).absolute(), isinstance(rows, datasets.DatasetDict)
    writer = _RowWriter(cache / ROWS / IMAGES)
    try:
        (cache / ROWS).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache / ROWS) as staged:
            for split, split_rows in rows.items() if has_splits else [("rows", rows)]:
                writer.write(_rows_of(split_rows), Path(staged, f"{split}.json"))
            folder = cache / ROWS / writer.digest.hexdigest()[:16]
            folder.mkdir(exist_ok=True)
            for file in Path(staged).iterdir():
                if not (folder / file.name).exists():  # a file's index is valid only while the file is untouched
                    file.replace(folder / file.name)
    except OSError as error:
        raise UserError(f"Cannot write the rows to {cache}: {error.strerror}. Choose another cache_dir.") from error
    return str(folder if has_splits else folder / "rows.json")


def _rows_of(rows: Any) -> Iterable[Any]:
    """Return the rows of a Dataset, a DataFrame or a list. Raise UserError for anything else, or if there are none."""
    if not isinstance(rows, datasets.Dataset | pandas.DataFrame | list | tuple):
        kinds = "a path, a Hub id, a datasets.Dataset, a pandas.DataFrame or a list of dicts"
        raise UserError(f"A dataset is {kinds}, not {type(rows).__name__}.")
    if not len(rows):
        raise UserError("The dataset has no rows.")
    if isinstance(rows, pandas.DataFrame):
        if rows.columns.has_duplicates:
            raise UserError(f"The DataFrame has two columns {rows.columns[rows.columns.duplicated()][0]}. Keep one.")
        # `to_dict` would turn a float32's 1.1 into 1.100000023841858.
        return (dict(zip(rows, cells, strict=True)) for cells in zip(*(rows[name].array for name in rows), strict=True))
    if not isinstance(rows, datasets.Dataset):
        return rows
    if rows.format["type"] == "custom":  # reading the Arrow table directly would skip the transform
        return _rows_with_transform(rows)
    return (record.fields for record in dataset_source(rows, "", "", Path(), None).records())


def _rows_with_transform(dataset: datasets.Dataset) -> Iterator[Any]:
    """Yield the rows of a Dataset that has a `with_transform`. Raise UserError if that transform is random.

    The rows are stored once, so every epoch would see the same random draw. Every row is read again, since the
    transform may change only some of them. Those of a small dataset are read many times, since changes may be rare.
    """
    comparable = _ComparableValues().convert
    for number in range(len(dataset)):
        row = dataset[number]
        yield row
        first = exact_json.dump(comparable(row))
        for _ in range(ceil(REPEATED_READS / len(dataset))):
            if exact_json.dump(comparable(dataset[number])) != first:
                raise UserError(
                    f"The dataset's with_transform is random: it gave two different results for row {number + 1}. "
                    "Rows are read once, so every epoch would see the same result. To change the images at each "
                    "visit, remove the random part and pass it as augment=, or as --augment FILE.py:NAME."
                )


class _ComparableValues(ValueConverter):
    """Replaces each image by a digest, so that two reads of a row can be compared without writing any file."""

    def convert_image(self, image: Image.Image) -> str:
        (pixels, *properties), orientation = appearance(image)
        return f"{content_digest(pixels)} {properties} {orientation}"

    def convert_file(self, content: bytes) -> str:
        return content_digest(content)


class _RowWriter(ValueConverter):
    """Writes rows as JSON and their images as files, and keeps a digest of all that it has written."""

    def __init__(self, images: Path) -> None:
        self.digest, self._images = hashlib.sha256(), images
        self._saved: dict[int, tuple[weakref.ref[Image.Image], str]] = {}
        self._has_relative_path = False

    def write(self, rows: Iterable[Any], path: Path) -> None:
        """Write the rows as one JSON document, so that messages name a row by its number and not by a line."""
        self.digest.update(path.name.encode())
        with path.open("wb") as file:
            for number, row in enumerate(rows, 1):
                line = self._line(row, number).encode(errors="backslashreplace")
                self.digest.update(line)
                file.write((b'{"rows": [\n' if number == 1 else b",\n") + line)
            file.write(b"\n]}\n")

    def _line(self, row: Any, number: int) -> str:
        """Return one row as JSON. A row with relative paths also records the folder where they start."""
        if not isinstance(row, Mapping):
            cause = row if isinstance(row, Exception) else f"it must be a dict of columns, not {type(row).__name__}."
            raise UserError(f"The dataset's row {number}: {cause}")
        self._has_relative_path = False
        try:
            fields = self.convert(row)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The dataset's row {number} cannot be read: {first_line(error)}") from error
        if self._has_relative_path:
            fields[IMAGE_ROOT] = str(Path.cwd() / str(fields.get(IMAGE_ROOT) or ""))
        return exact_json.dump(fields)

    def convert_text(self, text: str) -> str:
        is_path = (is_image_name(text) or is_video_name(text)) and "://" not in text
        self._has_relative_path |= is_path and not Path(text).is_absolute()
        return text

    def convert_image(self, image: Image.Image) -> str:
        """Save an image and return its name. An image object that many rows share is encoded only once."""
        if id(image) not in self._saved or self._saved[id(image)][0]() is not image:
            self._saved[id(image)] = weakref.ref(image), super().convert_image(image)
        return self._saved[id(image)][1]

    def convert_file(self, content: bytes) -> str:
        """Save a file under its digest and return its name."""
        path = self._images / (content_digest(content) + (suffix_of(content) or ".bin"))
        if not path.is_file():
            self._images.mkdir(exist_ok=True)
            write_atomically(path, content)
        return IMAGE_PREFIX + path.name

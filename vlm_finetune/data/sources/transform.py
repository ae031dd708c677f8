"""Applies `data.transform`, the user's function that rewrites, drops or multiplies a source's records."""

import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from io import SEEK_END
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from PIL import ExifTags, Image, ImageOps

from vlm_finetune.data.column_names import IMAGE_ROOT
from vlm_finetune.data.media.images import image_errors, open_image, tiff_pages
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.base import Record, Source, TransformCounts
from vlm_finetune.data.sources.python_values import ValueConverter, is_unchanged
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.kept_rows import images_folder, kept_name
from vlm_finetune.utils.user_code import code_identity, user_errors

Transform = Callable[[dict[str, Any]], Any]


def transformed(source: Source, transform: Transform, dataset: str, cache: Path) -> Source:
    """Return a source of the records that `transform` returns. `dataset` is the name that `source` was opened by.

    A slice such as `train[:10]` counts the records before the transform.
    """
    python_images = images_folder(dataset) if kept_name(dataset) else None
    counts = TransformCounts()
    records = _Replay(_transformed_records(source, transform, python_images, counts), cache)
    return replace(
        source,
        records=records.read,
        identity=[source.identity, code_identity(transform)],
        known_count=None,
        counter=None,
        whole=source.whole and transformed(source.whole, transform, dataset, cache),
        transform_counts=counts,
    )


def _transformed_records(
    source: Source, transform: Transform, python_images: Path | None, counts: TransformCounts
) -> Iterator[Record]:
    """Yield what `transform` returns for each record, and count it. A record that cannot be read passes through."""
    skipped = 0
    for record in source.records():
        skipped += record.skipped_before
        results: list[Any] = [record.fields]
        if isinstance(record.fields, dict):
            results = _apply(transform, record.fields, record.location, python_images)
            counts.records += 1
            counts.added += max(len(results) - 1, 0)
        if not results:
            counts.dropped += 1
            skipped += 1
        for number, fields in enumerate(results, 1):
            location = record.location if len(results) == 1 else f"{record.location} (result {number})"
            yield replace(record, location=location, fields=fields, skipped_before=skipped, is_added=number > 1)
            skipped = 0


def _apply(
    transform: Transform, fields: dict[str, Any], location: str, python_images: Path | None
) -> list[dict[str, Any]]:
    """Call `transform` on one record's fields, and return the fields of each record that it gives back."""
    values = _TransformValues(python_images)
    argument = values.for_user(fields)
    with user_errors(f"{location}: --transform"):
        returned = transform(argument)
    if returned is None:
        return []
    # The function may build a new dict, whose relative paths still start where those of the record did.
    image_root = {IMAGE_ROOT: fields[IMAGE_ROOT]} if IMAGE_ROOT in fields else {}
    results = []
    for result in returned if isinstance(returned, list | tuple) else [returned]:
        if not isinstance(result, Mapping):
            kind = type(result).__name__
            raise UserError(f"{location}: --transform must return a dict, a list of dicts or None, not {kind}.")
        try:
            results.append(image_root | {str(name): values.convert(value) for name, value in result.items()})
        except (ValueError, RecursionError) as error:
            raise UserError(f"{location}: the result of --transform cannot be read: {first_line(error)}") from error
    return results


class _TransformValues(ValueConverter):
    """Converts one record to the values that a user expects, and converts the user's result back.

    A number or an image that comes back untouched becomes exactly what it was. So `1.50` does not become `1.5`,
    and an image keeps its digest.
    """

    def __init__(self, python_images: Path | None) -> None:
        self._python_images = python_images
        """The folder of the images of rows that were given in Python, which were PIL images or bytes there."""
        self._originals: dict[int, tuple[Any, Any]] = {}
        """By `id`: each object that was made for the user, and the value that it was made from."""

    def for_user(self, value: Any) -> Any:
        """Return a copy of the value with ints and floats for JSON's numbers, and PIL images for embedded images."""
        made: Any = _number(value) if isinstance(value, exact_json.Number) else self._embedded_image(value)
        if made is None and isinstance(value, bytes):
            made = value
        if made is not None:
            self._originals[id(made)] = made, value
            return made
        if isinstance(value, dict):
            return {name: self.for_user(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.for_user(item) for item in value]
        return value

    def convert(self, value: Any) -> Any:
        """Return the plain form of a value from the user, or the original if it is one that came back untouched."""
        if id(value) in self._originals:
            original = self._originals[id(value)][1]
            if not isinstance(value, Image.Image) or self._is_untouched(value, original):
                return original
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
            return value
        return super().convert(value)

    def convert_file(self, content: bytes) -> dict[str, Any]:
        """Return the file in the form of `datasets`, which the layouts recognise under any column name."""
        return {"bytes": content, "path": None}

    def _is_python_image(self, value: Any) -> bool:
        return bool(self._python_images and isinstance(value, str) and value.startswith(str(self._python_images)))

    def _is_untouched(self, image: Image.Image, original: Any) -> bool:
        """Return whether the user's function left an image as it was opened from `original`."""
        opened_again = self._embedded_image(original)
        with suppress(OSError):  # the scan reports a damaged image, with its row
            return opened_again is not None and is_unchanged(image, opened_again)
        return True

    def _embedded_image(self, value: Any) -> Image.Image | None:
        """Return the upright image that a value embeds, or None. A PDF or a TIFF of several pages is not one image."""
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
            file = value["bytes"] or value["path"]
        elif isinstance(value, bytes) or self._is_python_image(value):
            file = value
        else:
            return None
        with suppress(BadRow), image_errors(Path()):
            content = file if isinstance(file, bytes) else Path(file).read_bytes()
            if len(list(tiff_pages(open_image(content, Path())))) > 1:
                return None
            image = open_image(content, Path())
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return image if is_upright else ImageOps.exif_transpose(image)
        return None


def _number(text: str) -> int | float:
    """Return a JSON number's text as an int if it is whole, or else as a float."""
    try:
        return int(text)
    except ValueError:
        return float(text)


class _Replay:
    """Lets many passes read records that are made only once, by keeping them in a temporary file.

    A scan makes several passes over a source: it counts the records, guesses the image root, and reads the rows.
    The user's function must not run again for each pass, since it may be slow or random.
    """

    def __init__(self, records: Iterator[Record], cache: Path) -> None:
        self._records = records
        self._failure: Exception | None = None
        try:
            cache.mkdir(parents=True, exist_ok=True)
            self._file = TemporaryFile(dir=cache)  # noqa: SIM115  It is closed when this object is freed.
        except OSError as error:
            raise UserError(f"Cannot write to {cache}: {error.strerror}. Choose another --cache-dir.") from error
        weakref.finalize(self, self._file.close)

    def read(self) -> Iterator[Record]:
        """Yield all records from the first, and make each one that no pass has reached yet."""
        offset = 0
        while offset < self._file.seek(0, SEEK_END) or self._append_next():
            self._file.seek(offset)
            record = pickle.load(self._file)
            offset = self._file.tell()
            yield record

    def _append_next(self) -> bool:
        """Make one more record and store it. Return False if there is none."""
        if self._failure:  # a generator that has raised looks finished, which would cut the data short
            raise self._failure
        try:
            record = next(self._records, None)
            if record is not None:
                self._file.write(_pickled(record))
        except Exception as error:
            self._failure = error
            raise
        return record is not None


def _pickled(record: Record) -> bytes:
    """Return a record as bytes. Raise UserError if the user's function put a value in it that pickle refuses."""
    try:
        return pickle.dumps(record)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"{record.location}: --transform returned a value that cannot be stored: {first_line(error)}. "
            "Return text, numbers, lists, dicts, images, bytes and paths."
        ) from error

"""Writes rows that were given in Python to the cache, where they are read like any file. See also `kept_rows`."""

import hashlib
import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np
import pandas
from PIL import ExifTags, Image, ImageOps

from vlm_finetune.data.column_names import IMAGE_ROOT
from vlm_finetune.data.media.images import content_digest, is_image_name, suffix_of
from vlm_finetune.data.media.videos import is_video_name
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.arrow import dataset_source
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import cache_root, write_atomically
from vlm_finetune.utils.kept_rows import IMAGE_PREFIX, IMAGES, ROWS


def as_dataset(rows: Any, cache_dir: str | None) -> str:
    """What --dataset takes, for a path, a Hub id, a Dataset, a DatasetDict, a DataFrame or a list of dicts."""
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    cache, has_splits = cache_root(cache_dir).absolute(), isinstance(rows, datasets.DatasetDict)
    writer = _Writer(cache / ROWS / IMAGES)
    try:
        (cache / ROWS).mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache / ROWS) as staged:
            for split, each in rows.items() if has_splits else [("rows", rows)]:
                writer.write(_rows_of(each), Path(staged, f"{split}.json"))
            folder = cache / ROWS / writer.digest.hexdigest()[:16]
            folder.mkdir(exist_ok=True)
            for file in Path(staged).iterdir():
                if not (folder / file.name).exists():  # an index of it holds only while it is untouched
                    file.replace(folder / file.name)
    except OSError as error:
        raise UserError(f"Cannot write the rows to {cache}: {error.strerror}. Choose another cache_dir.") from error
    return str(folder if has_splits else folder / "rows.json")


def image_content(image: Image.Image) -> bytes:
    """A file that loads to the same pixels: the image's own if it is unchanged, so that it stays the same image."""
    with suppress(OSError), Image.open(name := getattr(image, "filename", "")) as saved:
        is_unread = image.tell() == 0 and getattr(image, "tile", None) == saved.tile != []
        has_pages = saved.format == "TIFF" and getattr(saved, "is_animated", False)  # the object is one of them
        is_same = not has_pages and (is_unread or _look(saved) == _look(image))
        if is_same and suffix_of(content := Path(name).read_bytes()):
            return content
    image, file = ImageOps.exif_transpose(image), BytesIO()
    if not image.mode.startswith(("I", "F")):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file, "PNG" if image.mode in ("RGB", "RGBA", "I;16") else "TIFF", compress_level=1, icc_profile=None)
    return file.getvalue()


def _look(image: Image.Image) -> tuple[Any, ...]:
    pixels = image.tobytes(), image.mode, image.size, image.getpalette(), image.info.get("transparency")
    return pixels, image.getexif().get(ExifTags.Base.Orientation)


def _rows_of(rows: Any) -> Iterable[Any]:
    if not isinstance(rows, datasets.Dataset | pandas.DataFrame | list | tuple):
        kinds = "a path, a Hub id, a datasets.Dataset, a pandas.DataFrame or a list of dicts"
        raise UserError(f"A dataset is {kinds}, not {type(rows).__name__}.")
    if not len(rows):
        raise UserError("The dataset has no rows.")
    if isinstance(rows, pandas.DataFrame):
        if rows.columns.has_duplicates:
            raise UserError(f"The DataFrame has two columns {rows.columns[rows.columns.duplicated()][0]}. Keep one.")
        # Not to_dict, which makes 1.100000023841858 of a float32's 1.1.
        return (dict(zip(rows, cells, strict=True)) for cells in zip(*(rows[name].array for name in rows), strict=True))
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":  # Arrow's rows would skip a transform
        return (record.fields for record in dataset_source(rows, "", "", Path(), None).records())
    return rows


class _Writer:
    def __init__(self, images: Path) -> None:
        self.digest, self._images = hashlib.sha256(), images
        self._saved: dict[int, tuple[weakref.ref[Image.Image], str]] = {}
        self._has_relative_path = False

    def write(self, rows: Iterable[Any], path: Path) -> None:
        """As a JSON document, whose reader names a row by its number."""
        self.digest.update(path.name.encode())
        with path.open("wb") as file:
            for number, row in enumerate(rows, 1):
                line = self._line(row, number).encode(errors="backslashreplace")
                self.digest.update(line)
                file.write((b'{"rows": [\n' if number == 1 else b",\n") + line)
            file.write(b"\n]}\n")

    def _line(self, row: Any, number: int) -> str:
        if not isinstance(row, Mapping):
            cause = row if isinstance(row, Exception) else f"it must be a dict of columns, not {type(row).__name__}."
            raise UserError(f"The dataset's row {number}: {cause}")
        self._has_relative_path = False
        try:
            fields = self._plain(row)
        except (ValueError, RecursionError) as error:
            raise UserError(f"The dataset's row {number} cannot be read: {first_line(error)}") from error
        if self._has_relative_path:
            fields[IMAGE_ROOT] = str(Path.cwd() / str(fields.get(IMAGE_ROOT) or ""))
        return exact_json.dump(fields)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,)):
            value = Image.fromarray(value)
        if isinstance(value, Image.Image):
            return self._image(value)
        if isinstance(value, bytes | bytearray):
            with suppress(UnicodeError):
                return self._file(bytes(value)) if suffix_of(bytes(value)) else value.decode()
            return self._file(bytes(value))
        if isinstance(value, Mapping):
            if value.keys() == {"bytes", "path"}:
                return self._plain(value["bytes"] or value["path"])
            return {name: self._plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self._plain(item) for item in value]
        if isinstance(value, str | os.PathLike):
            text = os.fspath(value)
            is_path = (is_image_name(text) or is_video_name(text)) and "://" not in text
            self._has_relative_path |= is_path and not Path(text).is_absolute()
            return text
        if pandas.isna(value) is True:
            return None
        if isinstance(value, np.floating):
            return float(str(value))
        return value.tolist() if hasattr(value, "tolist") else value

    def _image(self, image: Image.Image) -> str:
        """Many rows may hold one object."""
        if id(image) not in self._saved or self._saved[id(image)][0]() is not image:
            try:
                content = image_content(image)
            except OSError as error:
                raise ValueError(f"its image is damaged ({error}).") from error
            self._saved[id(image)] = weakref.ref(image), self._file(content)
        return self._saved[id(image)][1]

    def _file(self, content: bytes) -> str:
        path = self._images / (content_digest(content) + (suffix_of(content) or ".bin"))
        if not path.is_file():
            self._images.mkdir(exist_ok=True)
            write_atomically(path, content)
        return IMAGE_PREFIX + path.name

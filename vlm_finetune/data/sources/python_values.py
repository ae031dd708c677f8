"""Turns the values that Python code puts in a record, such as PIL images and NumPy numbers, into plain values."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from PIL import ExifTags, Image, ImageOps

from vlm_finetune.data.media.images import suffix_of


class ValueConverter(ABC):
    """Converts a value to dicts, lists, text and numbers. A subclass says what stands for a file."""

    def convert(self, value: Any) -> Any:
        """Return the plain form of a value. Raise ValueError if the value contains a damaged image."""
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,)):
            value = Image.fromarray(value)
        if isinstance(value, Image.Image):
            return self.convert_image(value)
        if isinstance(value, bytes | bytearray):
            if not suffix_of(bytes(value)):
                with suppress(UnicodeError):
                    return value.decode()
            return self.convert_file(bytes(value))
        if isinstance(value, Mapping):
            if value.keys() == {"bytes", "path"}:
                return self.convert(value["bytes"] or value["path"])
            return {str(name): self.convert(item) for name, item in value.items()}
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self.convert(item) for item in value]
        if isinstance(value, str | os.PathLike):
            return self.convert_text(os.fspath(value))
        if pandas.isna(value) is True:
            return None
        if isinstance(value, np.floating):
            return float(str(value))  # 1.1 for a float32, not 1.100000023841858
        return value.tolist() if hasattr(value, "tolist") else value

    def convert_image(self, image: Image.Image) -> Any:
        """Return what stands for a PIL image in the record."""
        return self.convert_file(image_content(image))

    @abstractmethod
    def convert_file(self, content: bytes) -> Any:
        """Return what stands for an image or a video with this content in the record."""

    def convert_text(self, text: str) -> str:
        """Return what stands for a text or a path in the record."""
        return text


def image_content(image: Image.Image) -> bytes:
    """Return the content of a file that loads to the image's pixels.

    An unchanged image gives the file that it was opened from, so that it keeps that file's digest.
    """
    name = getattr(image, "filename", "")
    with suppress(OSError), Image.open(name) as saved:
        has_pages = saved.format == "TIFF" and getattr(saved, "is_animated", False)  # the image is only one page
        if not has_pages and is_unchanged(image, saved):
            content = Path(name).read_bytes()
            if suffix_of(content):
                return content
    try:
        image, file = ImageOps.exif_transpose(image), BytesIO()
        if not image.mode.startswith(("I", "F")):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        file_format = "PNG" if image.mode in ("RGB", "RGBA", "I;16") else "TIFF"
        image.save(file, file_format, compress_level=1, icc_profile=None)
    except OSError as error:
        raise ValueError(f"its image is damaged ({error}).") from error
    return file.getvalue()


def is_unchanged(image: Image.Image, original: Image.Image) -> bool:
    """Return whether an image still looks like `original`, which is its file opened again."""
    is_still_undecoded = image.tell() == 0 and getattr(image, "tile", None) == getattr(original, "tile", []) != []
    return is_still_undecoded or appearance(image) == appearance(original)


def appearance(image: Image.Image) -> tuple[Any, ...]:
    """Return everything that decides how an image looks. This decodes the image."""
    pixels = image.tobytes(), image.mode, image.size, image.getpalette(), image.info.get("transparency")
    return pixels, image.getexif().get(ExifTags.Base.Orientation)

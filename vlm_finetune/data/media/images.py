"""The one way an image is read, for training and prediction alike."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vlm_finetune.data.row import BadRow, ImageFile
from vlm_finetune.errors import first_line

LOADER_VERSION = 2
"""Part of the fingerprint of stored features. Raise it when `load_image` gives other pixels."""

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 500_000_000
# HEIC is listed so that a folder of phone photos is refused by name, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff", ".gif", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif"),
)
# Not all that Pillow opens: for EPS it would run Ghostscript on a dataset's file.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000")
_QUARTER_TURNS = {5, 6, 7, 8}
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def is_image_name(text: str) -> bool:
    """Of a path or a URL."""
    name = text[:2000].strip().lower()
    return name.partition("?")[0].rstrip().endswith(IMAGE_SUFFIXES) or ("?d=" in name and name.endswith(IMAGE_SUFFIXES))


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def inspect_image(path: Path) -> ImageFile:
    """Identify an image and read its size, without decoding it."""
    with _image_errors(path):
        content = _read(path)
        with _open(content, path) as image:
            width, height = image.size
            if _is_turned(image, content):
                width, height = height, width
    return ImageFile(str(path), content_digest(content), width, height)


def load_image(file: ImageFile) -> Image.Image:
    """Upright 8-bit RGB, with transparency put on white."""
    with _image_errors(path := Path(file.path)):
        content = _read(path)
        if content_digest(content) != file.digest:
            raise BadRow(f"the image {file.path} changed after the data was read. Start the run again.")
        image = _open(content, path)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def suffix_of(content: bytes) -> str | None:
    """The usual ending of a file with this content, or None where it is no image."""
    try:
        with _image_errors(Path()), _open(content, Path()) as image:
            name = image.format or ""
            return {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}.get(name, f".{name.lower()}")
    except BadRow:
        return None


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadRow(f"the image {path} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Scale it down.")
    if not path.is_file():
        raise BadRow(f"the image {path} is not a file.")
    return path.read_bytes()


def _open(content: bytes, path: Path) -> Image.Image:
    image = Image.open(BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(path)
    return image


def _is_turned(image: Image.Image, content: bytes) -> bool:
    if image.format == "TIFF":
        return False  # Pillow gives its size upright already
    if image.format == "PNG" and not any(mark in content for mark in _PNG_ORIENTATION_MARKS):
        return False  # Pillow would decode it to look
    return image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _eight_bits(image: Image.Image) -> Image.Image:
    """16 bits are scaled. 32 bits have no fixed range, so the narrowest usual one that fits is taken."""
    values = np.nan_to_num(np.asarray(image))
    low, high = float(values.min()), float(values.max())
    if image.mode.startswith("I;16") or (low >= 0 and 255 < high <= 65535):
        grey = values // 256
    elif low >= 0 and high <= 255:
        grey = values * 255 if image.mode == "F" and high <= 1 else values
    else:
        grey = (values.astype(np.float64) - low) * (255 / max(high - low, 1e-30))
    if "transparency" in image.info:
        grey = np.where(values == image.info["transparency"], 255, grey)
    return Image.fromarray(grey.astype(np.uint8))


@contextmanager
def _image_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadRow(f"the image {path} does not exist. Mend the path, or pass --image-root.") from error
    except UnidentifiedImageError as error:
        raise BadRow(f"{path} is damaged, or no image in a known format. Save it again as JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise BadRow(f"the image {path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise BadRow(f"the image {path} cannot be read: {first_line(error)}") from error

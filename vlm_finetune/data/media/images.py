"""Identifies and decodes images. Training and prediction both use this module, so they see the same pixels."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from threading import Lock

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from vlm_finetune.data.media.pdf import is_pdf, render_page
from vlm_finetune.data.row import BadRow, ImageFile, MediaFile, origin_of
from vlm_finetune.utils.errors import first_line

LOADER_VERSION = 3
"""This is part of the key of stored image features. Increase it when `load_image` starts to give other pixels."""

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 500_000_000
MAX_FILE_PAGES = 5000
# HEIC and DICOM cannot be decoded. They are listed so that a folder of them gives an error and is not silently skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff", ".gif", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif", ".dcm", ".pdf"),
)
# Pillow opens more formats than these, but for EPS it would run Ghostscript on a dataset's file.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000")
_TIFF_HEADERS = (b"II*", b"MM\0*", b"II+", b"MM\0+")
_REDUCED_OR_MASK = 0b101  # bits of a TIFF frame's NewSubfileType
_LEAST_STRETCH, _MOST_STRETCH = 1.2, 5
_QUARTER_TURNS = {5, 6, 7, 8}
_ONE_PAGE_AT_A_TIME = Lock()
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


class TooManyPixels(BadRow):
    """Raised when an image is over `MAX_PIXELS`."""


def is_image_name(text: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> bool:
    """Return whether a path or a URL ends in one of these suffixes, apart from a query or a `#page=`."""
    name = text[:2000].strip().lower().partition("#page=")[0]
    return name.partition("?")[0].rstrip().endswith(suffixes) or ("?d=" in name and name.endswith(suffixes))


def is_pdf_name(text: str) -> bool:
    return is_image_name(text, (".pdf",))


def may_have_pages(source: str | bytes) -> bool:
    """Return False if a file's name or first bytes show that it is neither a PDF nor a TIFF."""
    if isinstance(source, bytes):
        return is_pdf(source) or source.startswith(_TIFF_HEADERS)
    return is_image_name(source, (".pdf", ".tif", ".tiff")) or not is_image_name(source)


def content_digest(content: bytes) -> str:
    """Return the hash that identifies a file by its content."""
    return hashlib.sha256(content).hexdigest()[:32]


def page_digest(file_digest: str, page: int | None) -> str:
    """Return the hash that identifies one page of a file. The first page has the hash of the file."""
    return file_digest if page in (None, 1) else content_digest(f"{file_digest} {page}".encode())


def inspect_image(path: Path) -> ImageFile:
    """Identify an image and read its size, without decoding it."""
    with image_errors(path):
        return identify(path, *read_file(path))


def identify(path: Path, content: bytes, digest: str) -> ImageFile:
    """Return the `ImageFile` for a file that has already been read, without decoding it."""
    with image_errors(path), open_image(content, path) as image:
        return ImageFile(str(path), digest, *upright_size(image, content))


def upright_size(image: Image.Image, content: bytes) -> tuple[int, int]:
    """Return an image's width and height after its EXIF rotation, and with square pixels."""
    return (image.height, image.width) if _is_turned(image, content) else _with_square_pixels(image)


def _with_square_pixels(image: Image.Image) -> tuple[int, int]:
    """Return the size at which a viewer shows a TIFF whose two resolutions differ, as those of a fax do."""
    across, down = (float(value or 1) for value in image.info.get("dpi", (1, 1))) if image.format == "TIFF" else (1, 1)
    if not _LEAST_STRETCH <= max(across / down, down / across) <= _MOST_STRETCH:
        return image.size
    if image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
        across, down = down, across
    return round(image.width * max(down / across, 1)), round(image.height * max(across / down, 1))


def tiff_pages(image: Image.Image) -> Iterator[tuple[int, int]]:
    """Move `image` to each page of a TIFF in turn, and yield the page's size.

    Previews and masks do not count as pages. An image in another format yields nothing.
    """
    for frame in ImageSequence.Iterator(image) if image.format == "TIFF" else ():
        if not frame.tell() or not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK:
            yield _with_square_pixels(frame)


@lru_cache(maxsize=1)
def tiff_contents(content: bytes) -> tuple[Image.Image, list[tuple[int, tuple[int, int]]]]:
    """Return an open image, and the frame number and the size of each of its pages, if it is a TIFF.

    The last file stays open, because finding a page means reading the headers of all pages before it.
    """
    image = open_image(content, Path())
    return image, [(image.tell(), size) for size in islice(tiff_pages(image), MAX_FILE_PAGES + 1)]


def load_image(file: MediaFile, may_shrink: bool = False) -> Image.Image:
    """Decode an image or a page as upright 8-bit RGB, with transparent parts on white.

    With `may_shrink`, a JPEG is still read to its end, but is decoded at a smaller size, which is faster.
    """
    path = Path(file.path)
    with image_errors(path):
        content, digest = read_file(path)
        if page_digest(digest, file.page) != origin_of(file.digest):
            raise BadRow(f"the image {file.path} changed after the data was read. Start the run again.")
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError(path)
        if file.page and file.is_scalable:
            return render_page(content, path, file.page, (file.width, file.height))
        image = _tiff_page(content, file.page) if file.page else open_image(content, path)
        if may_shrink and image.format == "JPEG":
            image.draft(None, (1, 1))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image, size = image.convert("RGB"), (file.width, file.height)
        return image.resize(size, Image.Resampling.LANCZOS) if content.startswith(_TIFF_HEADERS) else image


def _tiff_page(content: bytes, page: int) -> Image.Image:
    """Decode one page of a TIFF, counted from 1."""
    with _ONE_PAGE_AT_A_TIME:
        image, pages = tiff_contents(content)
        image.seek(pages[page - 1][0])
        return ImageOps.exif_transpose(image)  # which makes a copy


def suffix_of(content: bytes) -> str | None:
    """Return the usual suffix of a file with this content, or None if the content is not an image or a PDF."""
    if is_pdf(content):
        return ".pdf"
    try:
        with image_errors(Path()), open_image(content, Path()) as image:
            name = image.format or ""
            return {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}.get(name, f".{name.lower()}")
    except TooManyPixels:
        return ".image"  # this is an image, and the code that opens the file will report the limit
    except BadRow:
        return None


def read_file(path: Path) -> tuple[bytes, str]:
    """Return a file's content and its digest. Raise BadRow if it is too large or is not a regular file."""
    status = path.stat()
    if status.st_size > MAX_FILE_BYTES:
        raise BadRow(f"the image {path} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Scale it down.")
    if not S_ISREG(status.st_mode):
        raise BadRow(f"the image {path} is not a file.")
    read = _read_cached if may_have_pages(path.name) else _read
    return read(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _read(path: Path, stamp: tuple[int, ...]) -> tuple[bytes, str]:
    """Return a file's content and its digest. `stamp` only makes `_read_cached` notice a changed file."""
    content = path.read_bytes()
    return content, content_digest(content)


_read_cached = lru_cache(maxsize=1)(_read)  # so that a document is not read and hashed again for each page


def open_image(content: bytes, path: Path) -> Image.Image:
    """Open an image without decoding it. Raise DecompressionBombError if it has more than `MAX_PIXELS`."""
    if is_dicom(content):
        raise BadRow(f"{path} is a DICOM file, which is not read. Save it as PNG, with the window that you view it in.")
    if content[4:12] in (b"ftypheic", b"ftypheix", b"ftyphevc") or (
        content[4:12] == b"ftypmif1" and b"heic" in content[:40]
    ):
        raise BadRow(f"{path} is a HEIC photo, which is not read. Save it again as JPEG or PNG.")
    image = Image.open(BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(path)
    return image


def _is_turned(image: Image.Image, content: bytes) -> bool:
    """Return whether the EXIF orientation swaps the image's width and height."""
    if image.format == "TIFF":
        return False  # Pillow gives its size upright already
    if image.format == "PNG" and not any(mark in content for mark in _PNG_ORIENTATION_MARKS):
        return False  # Pillow would decode the whole image to look for an orientation
    if image.format == "JPEG" and image.info.keys().isdisjoint(("exif", "xmp")):
        return False
    return image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def is_dicom(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is in DICOM's format."""
    return start[128:132] == b"DICM"


def _eight_bits(image: Image.Image) -> Image.Image:
    """Convert a 16-bit or 32-bit grey image to 8 bits.

    Cameras and scanners store 8 to 14 bits in a 16-bit file, and 32-bit values have no fixed range. So the narrowest
    usual range that fits is assumed. A few hot pixels do not count, and become white.
    """
    values = np.nan_to_num(np.asarray(image))
    low, high = float(values.min()), float(np.quantile(values, 0.9999, method="higher"))
    if image.mode.startswith("I;16") or (low >= 0 and 255 < high <= 65535):
        grey = values // next(step for step in (1, 4, 16, 64, 256) if high < 256 * step)
    elif low >= 0 and high <= 255:
        grey = values * 255 if image.mode == "F" and high <= 1 else values
    else:
        grey = (values.astype(np.float64) - low) * (255 / max(high - low, 1e-30))
    grey = np.minimum(grey, 255)
    if "transparency" in image.info:
        grey = np.where(values == image.info["transparency"], 255, grey)
    return Image.fromarray(grey.astype(np.uint8))


@contextmanager
def image_errors(path: Path) -> Iterator[None]:
    """Turn an error from reading or decoding this image into a BadRow that says what to do."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadRow(f"the image {path} does not exist. Fix the path, or pass --image-root.") from error
    except UnidentifiedImageError as error:
        raise BadRow(f"{path} is damaged, or no image in a known format. Save it again as JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise TooManyPixels(f"the image {path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise BadRow(f"the image {path} cannot be read: {first_line(error)}") from error

"""The one way an image is read, for training and prediction alike."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import BytesIO
from itertools import islice
from pathlib import Path
from stat import S_ISREG

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from vlm_finetune.data.media.pdf import is_pdf, render_page
from vlm_finetune.data.row import BadRow, ImageFile, MediaFile, origin_of
from vlm_finetune.utils.errors import first_line

LOADER_VERSION = 2
"""Part of the fingerprint of stored features. Raise it when `load_image` gives other pixels."""

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 500_000_000
# HEIC is listed so that a folder of phone photos is refused by name, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff", ".gif", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".heic", ".heif", ".pdf"),
)
# Not all that Pillow opens: for EPS it would run Ghostscript on a dataset's file.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000")
_TIFF_HEADERS = (b"II*", b"MM\0*", b"II+", b"MM\0+")
_REDUCED_OR_MASK = 0b101  # bits of a TIFF frame's NewSubfileType
_QUARTER_TURNS = {5, 6, 7, 8}
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


class TooManyPixels(BadRow):
    """The image is over `MAX_PIXELS`."""


def is_image_name(text: str, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> bool:
    """Of a path or a URL."""
    name = text[:2000].strip().lower().partition("#page=")[0]
    return name.partition("?")[0].rstrip().endswith(suffixes) or ("?d=" in name and name.endswith(suffixes))


def is_pdf_name(text: str) -> bool:
    return is_image_name(text, (".pdf",))


def may_have_pages(source: str | bytes) -> bool:
    """False where its name or its first bytes show that it is neither a PDF nor a TIFF."""
    if isinstance(source, bytes):
        return is_pdf(source) or source.startswith(_TIFF_HEADERS)
    return is_image_name(source, (".pdf", ".tif", ".tiff")) or not is_image_name(source)


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def page_digest(file_digest: str, page: int | None) -> str:
    return file_digest if page in (None, 1) else content_digest(f"{file_digest} {page}".encode())


def inspect_image(path: Path) -> MediaFile:
    """Identify an image and read its size, without decoding it."""
    with image_errors(path):
        return identify(path, *read_file(path))


def identify(path: Path, content: bytes, digest: str) -> MediaFile:
    with image_errors(path), open_image(content, path) as image:
        return ImageFile(str(path), digest, *upright_size(image, content))


def upright_size(image: Image.Image, content: bytes) -> tuple[int, int]:
    return (image.height, image.width) if _is_turned(image, content) else image.size


def tiff_pages(image: Image.Image) -> Iterator[tuple[int, int]]:
    """Moves `image` to each page, and gives its size. Previews and masks are no pages, and other formats have none."""
    for frame in ImageSequence.Iterator(image) if image.format == "TIFF" else ():
        if not frame.tell() or not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK:
            yield frame.size


def load_image(file: MediaFile, may_shrink: bool = False) -> Image.Image:
    """Upright 8-bit RGB, with transparency put on white. A JPEG that `may_shrink` is read whole, and drawn small."""
    with image_errors(path := Path(file.path)):
        content, digest = read_file(path)
        if page_digest(digest, file.page) != origin_of(file.digest):
            raise BadRow(f"the image {file.path} changed after the data was read. Start the run again.")
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError(path)
        if file.page and file.is_scalable:
            return render_page(content, path, file.page, (file.width, file.height))
        image = open_image(content, path)
        if file.page:
            next(islice(tiff_pages(image), file.page - 1, None))
        if may_shrink and image.format == "JPEG":
            image.draft(None, (1, 1))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def suffix_of(content: bytes) -> str | None:
    """The usual ending of a file with this content, or None where it is no image."""
    if is_pdf(content):
        return ".pdf"
    try:
        with image_errors(Path()), open_image(content, Path()) as image:
            name = image.format or ""
            return {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}.get(name, f".{name.lower()}")
    except TooManyPixels:
        return ".image"  # it is one, and whoever opens the file names the limit
    except BadRow:
        return None


def read_file(path: Path) -> tuple[bytes, str]:
    """Its content, and the digest of that."""
    if (status := path.stat()).st_size > MAX_FILE_BYTES:
        raise BadRow(f"the image {path} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Scale it down.")
    if not S_ISREG(status.st_mode):
        raise BadRow(f"the image {path} is not a file.")
    read = _remembered if may_have_pages(path.name) else _read
    return read(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _read(path: Path, stamp: tuple[int, ...]) -> tuple[bytes, str]:
    return (content := path.read_bytes()), content_digest(content)


_remembered = lru_cache(maxsize=1)(_read)  # or a long document would be read and hashed again for each page


def open_image(content: bytes, path: Path) -> Image.Image:
    image = Image.open(BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(path)
    return image


def _is_turned(image: Image.Image, content: bytes) -> bool:
    if image.format == "TIFF":
        return False  # Pillow gives its size upright already
    if image.format == "PNG" and not any(mark in content for mark in _PNG_ORIENTATION_MARKS):
        return False  # Pillow would decode it to look
    if image.format == "JPEG" and image.info.keys().isdisjoint(("exif", "xmp")):
        return False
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
def image_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BadRow(f"the image {path} does not exist. Mend the path, or pass --image-root.") from error
    except UnidentifiedImageError as error:
        raise BadRow(f"{path} is damaged, or no image in a known format. Save it again as JPEG or PNG.") from error
    except Image.DecompressionBombError as error:
        raise TooManyPixels(f"the image {path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise BadRow(f"the image {path} cannot be read: {first_line(error)}") from error

"""The one way an image is read, for training and prediction alike."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vlm_finetune.data.conversation import BadRow, ImageFile
from vlm_finetune.errors import first_line

LOADER_VERSION = 1
"""Part of the fingerprint of stored features. Raise it when `load_image` gives other pixels."""

_QUARTER_TURNS = {5, 6, 7, 8}


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def inspect_image(path: Path) -> ImageFile:
    """Identify an image and read its size, without decoding it."""
    with _image_errors(path):
        content = path.read_bytes()
        with Image.open(BytesIO(content)) as image:
            width, height = image.size
            if image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
                width, height = height, width
    return ImageFile(str(path), content_digest(content), width, height)


def load_image(file: ImageFile) -> Image.Image:
    """Upright 8-bit RGB, with transparency put on white."""
    with _image_errors(Path(file.path)):
        content = Path(file.path).read_bytes()
        if content_digest(content) != file.digest:
            raise BadRow(f"the image {file.path} changed after the data was read. Start the run again.")
        image = ImageOps.exif_transpose(Image.open(BytesIO(content)))
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _image_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BadRow(f"the image {path} does not exist. Image paths are relative to the data file.") from error
    except UnidentifiedImageError as error:
        raise BadRow(f"{path} is not an image in a format that Pillow reads.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadRow(f"the image {path} cannot be read: {first_line(error)}") from error

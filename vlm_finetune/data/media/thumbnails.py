"""Makes small copies of images for HTML reports and dashboards."""

from base64 import b64encode
from io import BytesIO

from PIL import Image

from vlm_finetune.data.media.clips import load_picture
from vlm_finetune.data.row import BadRow, MediaFile


def thumbnail(file: MediaFile, pixels: int = 720) -> Image.Image:
    """Return a copy of an image whose longer side is at most `pixels`."""
    image = load_picture(file.scaled(pixels / max(file.width, file.height)))
    image.thumbnail((pixels, pixels))
    return image


def thumbnail_address(file: MediaFile, pixels: int = 720) -> str | None:
    """Return a thumbnail as a data URI, or None if the image cannot be decoded."""
    try:
        return jpeg_address(thumbnail(file, pixels))
    except BadRow:
        return None


def jpeg_address(image: Image.Image, quality: int = 80) -> str:
    """Return an image as the data URI of a JPEG."""
    content = BytesIO()
    image.save(content, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"

"""Small copies of images, for pages and dashboards."""

from base64 import b64encode
from io import BytesIO

from PIL import Image

from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.row import BadRow, ImageFile


def thumbnail(file: ImageFile, pixels: int = 720) -> Image.Image:
    image = load_image(file)
    image.thumbnail((pixels, pixels))
    return image


def thumbnail_address(file: ImageFile, pixels: int = 720) -> str | None:
    """A data URI. None for an image that does not decode."""
    try:
        thumbnail(file, pixels).save(content := BytesIO(), "JPEG", quality=80)
    except BadRow:
        return None
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"

"""Converts a row's boxes to the pixels of their upright image, and checks them against it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from PIL import ExifTags, Image

from vlm_finetune.data.boxes import RELATIVE, Box, Boxes, with_each
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.row import BadRow, MediaFile, Part, Row, Turn, VideoFile
from vlm_finetune.utils.terminal import counted

OVERHANG = 0.005
"""A box may pass the image's edge by this share of the side, or by one pixel. Tools round, and count from 0 or 1."""
# For each EXIF orientation, this maps a point of the stored image to the upright image. Both run from 0 to 1.
_UPRIGHT: dict[int, Callable[[float, float], tuple[float, float]]] = {
    2: lambda x, y: (1 - x, y),
    3: lambda x, y: (1 - x, 1 - y),
    4: lambda x, y: (x, 1 - y),
    5: lambda x, y: (y, x),
    6: lambda x, y: (1 - y, x),
    7: lambda x, y: (1 - y, 1 - x),
    8: lambda x, y: (y, 1 - x),
}


def with_placed_boxes(row: Row) -> Row:
    """Return the row with its boxes in the pixels of their upright images, and clipped to those images.

    The row's images must have been found already, since their sizes are needed.
    """
    return with_each(row, _placed_turn)


def _placed_turn(row: Row, turn: Turn) -> Turn:
    """Return the turn with each of its boxes in the pixels of its upright image."""

    def placed(part: Part) -> Part:
        if not isinstance(part, Boxes) or part.form == "name":
            return part
        if part.form == "list" and len(row.images) != 1:
            raise BadRow(f"it has {counted(len(row.images), 'image')}, and a list of objects is about one.")
        return Boxes(part.text, part.form, tuple(_placed(box, part, row.images) for box in part.boxes))

    return replace(turn, parts=tuple(map(placed, turn.parts)))


def _placed(box: Box, part: Boxes, images: Sequence[MediaFile]) -> Box:
    """Return one box in the pixels of its upright image. Raise BadRow if it is outside the image or has no area."""
    if not 0 <= box.image < len(images):
        raise BadRow(f"it has {counted(len(images), 'image')}, and a box with the image_id {box.image}, from 0.")
    image = images[box.image]
    if isinstance(image, VideoFile):
        raise BadRow("it has a box on a video. Give the frame that it was drawn on as an image.")
    width, height = upright = image.width, image.height
    may_be_stored = part.before_exif or part.measured_on not in (None, RELATIVE, upright)
    orientation = _orientation(image) if may_be_stored else 1
    size = (height, width) if orientation > 4 else upright
    if image.page is None and is_image_name(image.path, (".tif", ".tiff")):  # its pixels may have been made square
        with Image.open(image.path) as stored:
            size = stored.size[::-1] if orientation > 4 else stored.size
    if part.measured_on and part.measured_on not in (RELATIVE, size):
        raise BadRow(
            f"its boxes were drawn on an image of {part.measured_on[0]:g} x {part.measured_on[1]:g}, and the file is "
            f"{width} x {height}. Use the image that was labelled, or scale the boxes and their size."
        )
    measured_width, measured_height = part.measured_on or size
    turned = _UPRIGHT.get(orientation, lambda x, y: (x, y))
    box = box.mapped(lambda x, y: turned(x / measured_width, y / measured_height))
    box = box.mapped(lambda x, y: (round(x * width, 3), round(y * height, 3)))
    inside, slack = box.clipped(width, height), [max(OVERHANG * side, 1) for side in upright * 2]
    description = f"{box.label[:80]} [{', '.join(f'{corner:g}' for corner in box.corners)}]".strip()
    if any(
        abs(given - kept) > allowed for given, kept, allowed in zip(box.corners, inside.corners, slack, strict=False)
    ):
        raise BadRow(f"its box {description}, as corners in pixels, lies outside its image of {width} x {height}.")
    if not box.is_point and (inside.corners[0] == inside.corners[2] or inside.corners[1] == inside.corners[3]):
        raise BadRow(f"its box {description}, as corners in pixels, has no area. Remove it.")
    return inside


def _orientation(file: MediaFile) -> int:
    """Return an image's EXIF orientation, from 1 to 8. An image without one is upright, which is 1."""
    try:
        with Image.open(file.path) as image:
            found = image.getexif().get(ExifTags.Base.Orientation)
    except OSError:  # Pillow cannot open a PDF, whose pages have no orientation
        return 1
    return found if found in _UPRIGHT else 1

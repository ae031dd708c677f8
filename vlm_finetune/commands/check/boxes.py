"""Finds boxes in the data that the model would learn at the wrong scale, or would not see at all."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.boxes import Boxes, box_parts
from vlm_finetune.data.row import MediaFile, Row, Text
from vlm_finetune.data.splits import Split
from vlm_finetune.models.image_fitting import fitting_of
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError

SAMPLED_ROWS = 2000
ENOUGH_BOXES = 20
"""If this many boxes all fit into small images, they are in pixels. Boxes on a scale of 0 to 1,000 would not."""
_NUMBER = r"\s*(\d{1,9}(?:\.\d+)?)\s*"
_PAIR = f"{_NUMBER},{_NUMBER}"
_AFTER_AXIS = r"""_?(?:\d|min|max)?["']?\s*[=:]\s*"?"""
_BOX = re.compile(rf"[\[(>]{_PAIR}(?:,|[\])]\s*,\s*[\[(]){_PAIR}[\])<]")
_COORDINATES = re.compile(
    rf"{_BOX.pattern}|(?:point|coordinate|click|box)\w*\W{{1,20}}{_PAIR}|\bx_?(?:1|min)?[\"']?\s*[=:]\s*\"?\d+\W+y",
    re.IGNORECASE,
)
_POINT = re.compile(rf"(?i:point|coordinate|click|position)\w*\W{{1,20}}{_NUMBER}[, ]{_NUMBER}[\])<]")
_NAMED_POINT = re.compile(rf"\bx{_AFTER_AXIS}{_NUMBER}\W{{1,8}}y{_AFTER_AXIS}{_NUMBER}", re.IGNORECASE)
_ADVICE = "Give them in an objects column, and they are converted (docs/boxes.md)"


def refuse_wrong_scale(split: Split, spec: ModelSpec, settings: DataSettings) -> None:
    """Raise a `UserError` if typed coordinates fit the original image, and lie beyond the model's scale."""
    if not spec.reads_images or settings.coordinates_as_written or settings.reading_version < 2:
        return
    for row in (row for row in _sample(split) if row.images):
        image, text = row.images[0], _typed_text(row)
        with suppress(ValueError):  # The image is too thin for the processor, so it is padded first.
            width, height = spec.family.box_frame(spec.processor, image.width, image.height) or (1024, 1024)
            typed = (found for pattern in (_BOX, _POINT, _NAMED_POINT) for found in pattern.findall(text))
            for numbers in (list(map(float, found)) for found in typed):
                if _fits(numbers, image) and (max(numbers[::2]) > width + 1 or max(numbers[1::2]) > height + 1):
                    raise UserError(
                        f"{row.location} has the coordinates {', '.join(f'{number:g}' for number in numbers)} in "
                        f"pixels of its image of {image.width} x {image.height}, which is beyond this model's scale. "
                        f"{_ADVICE}, or scale them yourself. To train them as they are, pass --coordinates-as-written."
                    )


def _sample(split: Split) -> list[Row]:
    return [split.index.row(number) for number in split.numbers[:: max(len(split) // SAMPLED_ROWS, 1)]]


def box_warnings(split: Split, spec: ModelSpec) -> list[str]:
    """Return warnings about boxes, from an even sample of the rows. Each kind of warning names its first row."""
    if not spec.reads_images:
        return []
    rows = _sample(split)
    in_pixels = spec.family.box_frame(spec.processor, 100, 100) is not None
    written = _in_other_pixels(rows, spec) if in_pixels else _in_pixels(rows)
    return list(filter(None, [next(written, None), next(_padded(rows, spec), None), next(_cropped(rows), None)]))


def _typed_text(row: Row) -> str:
    """Return the row's text and calls as the user wrote them, without boxes from an objects column."""
    parts = (part for turn in row.turns for part in turn.parts)
    texts = [part.text for part in parts if isinstance(part, Text) and not isinstance(part, Boxes)]
    return "\n".join([*texts, *(call.arguments for turn in row.turns for call in turn.calls)])


def _in_other_pixels(rows: Sequence[Row], spec: ModelSpec) -> Iterator[str]:
    """Yield a warning for each row with typed coordinates whose image the processor resizes.

    This is for a model that reads coordinates as pixels of the resized image.
    """
    for row in rows:
        for image in row.images if _COORDINATES.search(_typed_text(row)) else ():
            with suppress(ValueError):  # The image is too thin for the processor, so it is padded first.
                seen = spec.family.box_frame(spec.processor, image.width, image.height)
                if seen and seen != (image.width, image.height):
                    yield (
                        f"{row.location} has boxes or points, and its image of {image.width} x {image.height} is "
                        f"resized to {seen[0]} x {seen[1]}. This model reads them as pixels of the resized image, and "
                        f"they are trained as written. {_ADVICE}. Or scale them to that size."
                    )


def _in_pixels(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a warning for each typed box that seems to be in pixels.

    This is for a model that is not told the image's size. Numbers count as pixels only if their range or the row's text
    shows that they are.
    """
    texts = [(row, row.images[0], _typed_text(row)) for row in rows if row.images]
    boxes = [(row, image, text, list(map(float, box))) for row, image, text in texts for box in _BOX.findall(text)]
    boxes = [(row, image, text, box) for row, image, text, box in boxes if max(box) > 1]
    small = [(image, box) for _, image, _, box in boxes if min(image.width, image.height) <= 800]
    all_fit = len(small) >= ENOUGH_BOXES and all(_fits(box, image) for image, box in small)
    for row, image, text, box in boxes:
        if _fits(box, image) and (max(box) > (100 if all_fit else 1000) or "pixel" in text.lower()):
            yield (
                f"{row.location} seems to have boxes in pixels of its image of {image.width} x {image.height}. The "
                f"model gets the image resized, and they are trained as written. {_ADVICE}."
            )


def _padded(rows: Sequence[Row], spec: ModelSpec) -> Iterator[str]:
    """Yield a warning for each row with typed coordinates whose image gets margins, which those do not follow."""
    fitting = fitting_of(spec.processor)
    for row in rows:
        sizes = [(image.width, image.height) for image in row.images]
        if any(fitting.padded_size(size) != size for size in sizes) and _COORDINATES.search(_typed_text(row)):
            yield (
                f"{row.location} has boxes or points, and its image is padded, which moves what they point at. They "
                f"are trained as written. {_ADVICE}. Or pass --set model.max_stretch=null."
            )


def _fits(box: Sequence[float], image: MediaFile) -> bool:
    """Return whether the box `[x1, y1, x2, y2]` lies inside the image if its numbers are pixels."""
    return max(box[::2]) <= image.width + 1 and max(box[1::2]) <= image.height + 1


def _cropped(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a warning for each row with an object outside the part of the image that the model sees."""
    for row in rows:
        if any(part.frame and not part.frame.shows(box) for part in box_parts(row.turns) for box in part.boxes):
            yield (
                f"{row.location} has an object outside the square that this model crops from an image. Such objects "
                "are left out of the answers, and count as missed. Choose a --model that sees whole images."
            )

"""Works out what a box's four numbers mean. Datasets on the Hub call them `bbox` in every format."""

from collections.abc import Sequence

from vlm_finetune.data.boxes import RELATIVE, Size
from vlm_finetune.data.layouts.cells import Agree
from vlm_finetune.data.row import BadRow

_FORMATS = ("xyxy", "xywh", "xyxy_relative", "xywh_relative", "yolo")
_SLACK = 1.02


def is_relative(form: str) -> bool:
    """Return whether a box format measures from 0 to 1, and not in pixels."""
    return form == "yolo" or form.endswith("_relative")


def corners_of(numbers: Sequence[float], form: str) -> tuple[float, ...]:
    """Return a box as left, top, right and bottom, or a point as it is. Raise BadRow if a size is negative."""
    if len(numbers) == 2:
        return tuple(numbers)
    left, top, right, bottom = _corners(numbers, form)
    if right < left or bottom < top:
        raise BadRow(
            f"its box [{', '.join(f'{number:g}' for number in numbers)}], read as {form}, ends before it starts."
        )
    return left, top, right, bottom


def format_of(boxes: Sequence[Sequence[float]], size: Size | None, agree: Agree) -> str:
    """Return the box format of the whole file. Raise BadRow if the numbers do not decide it.

    It is the only format in which no box has a negative size or, if there are several, the only one in which every box
    is inside its image.
    """
    largest = max(map(max, boxes))
    candidates = {form for form in _FORMATS if not largest or is_relative(form) == (largest <= _SLACK)}
    candidates = {form for form in candidates if all(_has_valid_size(_corners(box, form)) for box in boxes)}
    possible = agree("box formats", candidates)
    inside = agree(
        "box formats inside", {form for form in candidates if all(_is_inside(box, form, size) for box in boxes)}
    )
    found = possible if len(possible) == 1 else inside
    if len(found) == 1:
        return min(found)
    raise BadRow(
        "the file does not show what its boxes' numbers mean. Pass --box-format: xywh for left, top, width and height "
        "as in COCO, xyxy for corners, xywh_relative or xyxy_relative for those from 0 to 1, or yolo."
    )


def _corners(numbers: Sequence[float], form: str) -> tuple[float, float, float, float]:
    x, y, third, fourth = numbers
    if form == "yolo":
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    return (x, y, x + third, y + fourth) if form.startswith("xywh") else (x, y, third, fourth)


def _has_valid_size(corners: Sequence[float]) -> bool:
    """Return whether neither the width nor the height of a box is negative."""
    return corners[2] >= corners[0] and corners[3] >= corners[1]


def _is_inside(numbers: Sequence[float], form: str, size: Size | None) -> bool:
    """Return whether a box in this format lies within an image of this size. An unknown size fits any box."""
    if is_relative(form):
        size = RELATIVE
    if size is None:
        return True
    return all(
        1 - _SLACK <= number / side <= _SLACK for number, side in zip(_corners(numbers, form), size * 2, strict=True)
    )

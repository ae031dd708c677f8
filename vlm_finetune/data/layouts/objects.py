"""Reads bounding boxes from an `objects` column, and works out what their four numbers mean.

The column is either the answer itself, as on the Hub, or the values for ms-swift's <bbox> and <ref-object> tags.
Datasets on the Hub call the numbers `bbox` in every format.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.boxes import DETECT, RELATIVE, Box, Boxes, Size
from vlm_finetune.data.column_names import ALL_CLASSES, OBJECTS, PREDICTION, plain_name
from vlm_finetune.data.layouts import columns
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.values import is_empty, parsed, parsed_if_like, text_of, truth_of
from vlm_finetune.data.row import BadRow, Part, Row, Text, Turn
from vlm_finetune.utils.terminal import counted

MOST_NAMED_CLASSES = 100
_FORMAT_KEYS = ("xyxy", "xywh", "yolo")
"""The names of these keys say which format their boxes have."""
_BOX_KEYS = (*_FORMAT_KEYS, "bbox", "bboxes", "box", "boxes")
_LABEL_KEYS = (
    *("ref", "name", "names", "category_name", "class_name", "label", "labels", "category", "categories", "class"),
    *("classes", "category_id", "class_id", "caption"),
)
_TAG = re.compile("(<bbox>|<ref-object>)")
_STRUCTURE = r"[\[{]"
_FORMATS = ("xyxy", "xywh", "xyxy_relative", "xywh_relative", "yolo")
_EDGE_TOLERANCE = 1.02
"""A box still counts as inside its image if it reaches up to this multiple of the image's side."""


def matches(cells: Cells, settings: DataSettings) -> bool:
    """Return whether the record's objects are its answer. Beside another answer, they only annotate the image."""
    if OBJECTS not in cells or settings.answer_column or columns.column_roles(cells, settings)[1]:
        return False
    value = parsed_if_like(cells.peek(OBJECTS), _STRUCTURE)
    if isinstance(value, str):
        return "box" in value  # this is broken JSON, and reading it will report that
    return are_objects(value) or (not value and (cells.peek(PREDICTION) is None or _predicted(cells) is not None))


def are_objects(value: Any) -> bool:
    """Return whether a value is an object with boxes, or a list of such objects."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(plain_name(key) in _BOX_KEYS for key in first)


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    """Return the turns up to the question. A record without a question gets the default prompt for detection."""
    turns, classes = columns.read(cells, settings), parsed_if_like(cells.take(ALL_CLASSES), _STRUCTURE)
    if turns[-1].text.strip() or settings.prompt is not None:
        return turns
    named = classes if isinstance(classes, list) and len(classes) <= MOST_NAMED_CLASSES else []
    listed = ": " + ", ".join(sorted({" ".join(str(name).split()) for name in named})) if named else ""
    return [Turn.of("user", f"{DETECT}{listed}.")]


def with_boxes(row: Row, cells: Cells, layout: str, for_training: bool, agree: Agree) -> Row:
    """Add a record's boxes to its row, as the answer or in place of tags. The row must already have its images."""
    if cells.peek(OBJECTS) is not None and any(_TAG.search(turn.text) for turn in row.turns):
        return _filled(row, cells, for_training)
    answers = [turn for turn in row.turns if turn.role == "assistant" and cells.settings.reading_version > 1]
    for text in (text for turn in answers for text in (turn.text, *(call.arguments for call in turn.calls))):
        if (
            for_training
            and (tag := _TAG.search(text))
            and not re.search(r"</(bbox|ref-object)>|<bbox>[\s\[(]*\d", text)
        ):
            raise BadRow(
                f"its answer has the placeholder {tag[0]}, which only an objects column fills, and not in a call."
            )
    column = (cells.first([cells.settings.answer_column]) or OBJECTS) if layout == OBJECTS else None
    if not for_training:
        cells.take(column)
        return row
    if cells.peek(column) is None:
        # The answer may be boxes that `predict` wrote and the user corrected. They are in the original image's pixels
        # and not in the model's coordinates, so they must not be trained as text.
        is_answer = PREDICTION in map(plain_name, cells.read)
        if not (is_answer and agree("predicted boxes", set() if _predicted(cells) is None else {"boxes"})):
            return row
        column = PREDICTION
    answer = Turn.of("assistant", _listed(cells, column or OBJECTS, agree))
    return replace(row, turns=(*row.prompt, answer), accepted=())


def _predicted(cells: Cells) -> list[Any] | None:
    """Return the boxes in a record's `prediction`, or None if the prediction is not a list of boxes."""
    value = parsed_if_like(cells.peek(PREDICTION), r"\[")
    is_boxes = isinstance(value, list) and all(isinstance(item, dict) and "xyxy" in item for item in value)
    return value if is_boxes else None


def _listed(cells: Cells, column: str, agree: Agree) -> Boxes:
    """Read a column as a list of labelled boxes, which is the whole answer."""
    table, settings = _table(cells, column), cells.settings
    key, numbers = _numbers_in(table, column)
    if any(len(box) != 4 for box in numbers):
        raise BadRow(f"each box of its {column} must be four numbers.")
    labels = _labels_in(table)
    is_unlabelled = not table.first(_LABEL_KEYS)
    if numbers and (
        agree("labels of boxes", {"none"} if is_unlabelled else set())
        or (is_unlabelled and settings.reading_version < 2)
    ):
        labels = ["object"] * len(numbers)
    if len(labels) != len(numbers):
        raise BadRow(f"its {column} has {len(numbers)} box(es) and {counted(len(labels), 'label')}.")
    size = _size_in(cells)
    if key in _FORMAT_KEYS or not numbers:
        form = key or ""
    elif "ref" in table:
        form = _swift_format(table)
    else:
        form = format_of(numbers, size, agree) if settings.box_format == "auto" else settings.box_format
    crowd, difficult = (_flags(table.take(name)) for name in ("iscrowd", "difficult"))

    def ignored(index: int) -> Literal["", "crowd", "difficult"]:
        if index in crowd:
            return "crowd"
        return "difficult" if index in difficult else ""

    boxes = tuple(Box(labels[index], corners_of(box, form), 0, ignored(index)) for index, box in enumerate(numbers))
    return Boxes("<boxes>", "list", boxes, RELATIVE if is_relative(form) else size, settings.boxes_before_exif)


def _filled(row: Row, cells: Cells, for_training: bool) -> Row:
    """Replace the row's <bbox> and <ref-object> tags, in order, by the boxes and the names in its objects."""
    table = _table(cells, OBJECTS)
    form, numbers, names = _swift_format(table), _numbers_in(table, OBJECTS)[1], _labels_in(table)
    if any(len(box) not in (2, 4) for box in numbers):
        raise BadRow("each box of its objects must be four numbers, or two for a point.")
    images = [int(_number(value, "image_id")) for value in _as_list(table.take(table.first(["image_id", "image"])))]
    images += [0] * (len(numbers) - len(images))
    measured = RELATIVE if is_relative(form) else None, cells.settings.boxes_before_exif
    boxes = [Box("", corners_of(box, form), image) for box, image in zip(numbers, images, strict=False)]
    fillings = {
        "<bbox>": [Boxes("<bbox>", "box", (box,), *measured) for box in boxes],
        "<ref-object>": [Boxes("<ref-object>", "name", (Box(name, ()),)) for name in names],
    }
    for tag, given in fillings.items():
        wanted = sum(turn.text.count(tag) for turn in row.turns)
        if wanted > len(given) or (for_training and 0 < wanted < len(given)):
            pair = " For a pair, give chosen and rejected as lists of objects (--layout objects)."
            advice = "Write one each." + (pair if wanted < len(given) else "")
            raise BadRow(f"it has {counted(wanted, f'{tag} tag')}, and its objects fill {len(given)}. {advice}")
    remaining = {tag: iter(given) for tag, given in fillings.items()}

    def pieces(part: Part) -> Iterator[str | Part]:
        """Split a text part at its tags, and yield the next box or name in place of each tag."""
        for piece in filter(None, _TAG.split(part.text)) if isinstance(part, Text) else [part]:
            yield next(remaining[piece]) if isinstance(piece, str) and piece in remaining else piece

    def filled(turn: Turn) -> Turn:
        parts = [piece for part in turn.parts for piece in pieces(part)]
        return replace(turn, parts=Turn.of(turn.role, *parts).parts)

    return replace(row, turns=tuple(filled(turn) if _TAG.search(turn.text) else turn for turn in row.turns))


def _table(cells: Cells, column: str) -> Cells:
    """Return a column's objects as one list for each key, whether the cell has that form or is a list of objects."""
    value = cells.take(column)
    value = parsed(value, column) if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {key: [item.get(key) for item in value] for key in dict.fromkeys(key for item in value for key in item)}
    if not isinstance(value, dict):
        raise BadRow(f"its {column} must be a list of objects, or an object of lists, with a bbox and a label.")
    return cells.inside(value, column)


def _numbers_in(table: Cells, column: str) -> tuple[str | None, list[list[float]]]:
    """Return the key that has the boxes, and the numbers of each box."""
    key = table.filled(_BOX_KEYS)
    if key is None and table.unread():
        raise BadRow(f"its {column} has no bbox, only {', '.join(table.unread())[:200]}.")
    boxes = _as_list(table.take(key))
    if boxes and not isinstance(boxes[0], list | dict | None):
        boxes = [boxes]  # one object, with no list around it
    return key, [[_number(value, "box") for value in _as_list(box)] for box in boxes]


def _labels_in(table: Cells) -> list[str]:
    """Return the label of each object. Raise BadRow if one is empty."""
    labels = _as_list(table.take(table.filled(_LABEL_KEYS)))
    if any(map(is_empty, labels)):
        raise BadRow("one of its objects has no label.")
    return [" ".join(text_of(label, "label").split()) for label in labels]


def _swift_format(table: Cells) -> str:
    """Return the box format of ms-swift's objects, from their `bbox_type` or else from --box-format."""
    kinds = set(map(str, _as_list(table.take("bbox_type")))) or {"real"}
    if kinds not in ({"real"}, {"norm1"}):
        raise BadRow(f"its bbox_type must be real or norm1, not {', '.join(sorted(kinds))[:80]}.")
    if table.settings.box_format != "auto" and "bbox_type" not in table:
        return table.settings.box_format
    return "xyxy" if kinds == {"real"} else "xyxy_relative"


def _size_in(cells: Cells) -> Size | None:
    """Return the image size that the record states, or None. Some tools write 0 for a size that they do not know."""
    width, height = (_number(cells.take(name) or 0, name) for name in ("width", "height"))
    return (width, height) if width > 0 and height > 0 else None


def _flags(values: Any) -> set[int]:
    """Return the positions of the values that are true."""
    return {index for index, value in enumerate(_as_list(values)) if truth_of(value)}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _number(value: Any, what: str) -> float:
    """Return a value as a finite float. Raise BadRow, naming `what`, if it is not one."""
    try:
        number = float(value)
        if math.isfinite(number):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"its {what} has {ascii(value)[:80]} where a number belongs.")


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
    candidates = {form for form in _FORMATS if not largest or is_relative(form) == (largest <= _EDGE_TOLERANCE)}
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
    """Convert four numbers in this box format to left, top, right and bottom."""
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
    corners = zip(_corners(numbers, form), size * 2, strict=True)
    return all(1 - _EDGE_TOLERANCE <= corner / side <= _EDGE_TOLERANCE for corner, side in corners)

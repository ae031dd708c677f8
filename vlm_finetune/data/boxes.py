"""Defines bounding boxes and points.

A row keeps them in pixels of the upright original image, whatever the data uses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from vlm_finetune.data.row import Row, Text, Turn

Size = tuple[float, float]
RELATIVE: Size = (1, 1)

DETECT = "Detect each object, with its label and bounding box"
"""The default question for a row with objects. A colon and the dataset's classes may follow it."""


@dataclass(frozen=True)
class Box:
    """Represents a labelled bounding box, or a labelled point."""

    label: str
    corners: tuple[float, ...]
    """Left, top, right and bottom, or a point's x and y."""
    image: int = 0
    """The position among the row's images of the image that the box lies on."""
    ignored: Literal["", "crowd", "difficult"] = ""
    """Why the box is ignored, if it is. It is then not trained, and a score does not depend on finding it."""

    @property
    def is_point(self) -> bool:
        return len(self.corners) == 2

    @property
    def rounded(self) -> list[float]:
        return [round(float(number), 1) for number in self.corners]

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"label": self.label, "xyxy": self.rounded}
        if self.ignored:
            content[self.ignored] = True
        return content

    def mapped(self, point: Callable[[float, float], tuple[float, float]]) -> Self:
        """Return the box after moving each corner with `point`, with its corners in order again."""
        xs, ys = zip(*map(point, self.corners[::2], self.corners[1::2]), strict=True)
        return replace(self, corners=(min(xs), min(ys), max(xs), max(ys))[: len(self.corners)])

    def scaled(self, factor: float) -> Self:
        return self.mapped(lambda x, y: (x * factor, y * factor))

    def clipped(self, width: float, height: float) -> Self:
        return self.mapped(lambda x, y: (min(max(x, 0), width), min(max(y, 0), height)))


@dataclass(frozen=True)
class Frame:
    """Converts between a model's box coordinates and the original image's pixels."""

    original: Size
    seen: Size
    """The area that the model sees, centred on the original and in its pixels. Margins enlarge it, crops shrink it."""
    scale: Size
    """The width and the height of that area in the model's numbers, such as 1000 by 1000."""
    y_first: bool

    def shows(self, box: Box) -> bool:
        """Return whether any part of the box lies in the area that the model sees."""
        left, top, right, bottom = (box.mapped(self._scaled).corners * 2)[:4]
        return right >= 0 and bottom >= 0 and left <= self.scale[0] and top <= self.scale[1]

    def to_model(self, box: Box) -> Box:
        """Convert a box from the original's pixels to the model's numbers."""
        return self._in_order(box.mapped(self._scaled).clipped(*self.scale))

    def to_original(self, box: Box) -> Box:
        """Convert a box from the model's numbers to the original's pixels."""
        return self._in_order(box).mapped(self._unscaled).clipped(*self.original)

    def _scaled(self, *point: float) -> tuple[float, float]:
        axes = zip(point, self.original, self.seen, self.scale, strict=True)
        x, y = ((value - (whole - seen) / 2) * scale / seen for value, whole, seen, scale in axes)
        return x, y

    def _unscaled(self, *point: float) -> tuple[float, float]:
        axes = zip(point, self.original, self.seen, self.scale, strict=True)
        x, y = (value * seen / scale + (whole - seen) / 2 for value, whole, seen, scale in axes)
        return x, y

    def _in_order(self, box: Box) -> Box:
        """Swap x and y if the model writes y first."""
        return box.mapped(lambda x, y: (y, x)) if self.y_first else box


@dataclass(frozen=True)
class Boxes(Text):
    """Represents a part of a turn that stands for boxes.

    Its text is a placeholder until `BoxFormat.written` has replaced it.
    """

    form: Literal["list", "box", "name"]
    """`list` is a whole answer that lists objects. `box` and `name` are one box or one object's name in a sentence."""
    boxes: tuple[Box, ...]
    measured_on: Size | None = None
    """The image size that the data's numbers refer to. It and `before_exif` are applied once the image is found."""
    before_exif: bool = False
    frame: Frame | None = None
    """The coordinate frame of the text, once that is written. A model's answer to the row is read in the same frame."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        boxes = tuple(Box(**box | {"corners": tuple(box["corners"])}) for box in saved["boxes"])
        frame = saved["frame"]
        if frame:
            frame = Frame(tuple(frame["original"]), tuple(frame["seen"]), tuple(frame["scale"]), frame["y_first"])
        return cls(saved["text"], saved["form"], boxes, frame=frame)


def box_parts(turns: Sequence[Turn]) -> list[Boxes]:
    """Return the parts of these turns that have coordinates."""
    return [part for turn in turns for part in turn.parts if isinstance(part, Boxes) and part.form != "name"]


def boxes_in(turns: Sequence[Turn]) -> list[Box]:
    return [box for part in box_parts(turns) for box in part.boxes]


def with_each(row: Row, change: Callable[[Row, Turn], Turn]) -> Row:
    """Return the row with `change` applied to each turn that contains boxes, on both sides of a preference pair."""

    def changed(turn: Turn) -> Turn:
        return change(row, turn) if any(isinstance(part, Boxes) for part in turn.parts) else turn

    return replace(row, turns=tuple(map(changed, row.turns)), rejected=row.rejected and with_each(row.rejected, change))

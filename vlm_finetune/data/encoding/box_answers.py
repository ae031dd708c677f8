"""Finds the boxes and points in a generated answer, and converts them to the original image's pixels."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from vlm_finetune.data.boxes import Box, Frame

_NUMBER = r"-?\d{1,9}(?:\.\d{1,20})?"
_PAIR = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
# Any convention's syntax is read, so that an untuned model is not marked down for its punctuation.
_COORDINATES = re.compile(
    rf"\[{_PAIR}(?:,{_PAIR})?\]|<\|box_start\|>\({_PAIR}\)(?:,\({_PAIR}\))?<\|box_end\|>|\({_PAIR}\), ?\({_PAIR}\)"
    rf"|<box>\[\[{_PAIR}(?:,{_PAIR})?\]\]</box>|(?:<loc\d{{4}}><loc\d{{4}}>){{1,2}}"
    r"|(?<= )\d{3}(?: \d{3}){3}(?= *$)",
    re.MULTILINE,
)
_NAME = re.compile(r"(?:<\|object_ref_start\|>|<ref>)(.*?)(?:<\|object_ref_end\|>|</ref>)")
_LABEL_AFTER = re.compile(r"(?:<loc\d{4}>)+(?:<seg\d{3}>)*(.*?)(?= ; |;? ?<loc|$)", re.MULTILINE)
_MOST_OVERSHOOT = 1.1
"""A model may miss the edge of the image by a little. Numbers that begin further out, such as years, are no box."""


def read_boxes(text: str, frame: Frame, is_list: bool) -> list[Box]:
    """Return the boxes in an answer, in pixels of the original image.

    In a list of objects, a box without a label is left out, because it is the start of an object that was cut off.
    """
    found = [box for _, box in _found(text, frame, is_list) if not box.is_point]
    return [box for box in found if box.label] if is_list else found


def list_in_pixels(text: str, frame: Frame) -> str:
    """Rewrite a list of objects as JSON in pixels. A text that lists no object is returned unchanged."""
    boxes = read_boxes(text, frame, is_list=True)
    return json.dumps([box.to_json() for box in boxes], ensure_ascii=False) if boxes else text


def sentence_in_pixels(text: str, frame: Frame, is_trained_form: Callable[[str], bool] | None = None) -> str:
    """Replace each box or point in the text with its pixels, and leave all other numbers as they are.

    Pass `is_trained_form` if the model was also trained on answers without boxes. A group of numbers then counts only
    if that function accepts its text, and it lies wholly on the image.
    """
    for match, box in reversed(list(_found(text, frame, False))):
        if _are_coordinates(match[0], frame, is_trained_form):
            text = text[: match.start()] + json.dumps(box.rounded) + text[match.end() :]
    return _NAME.sub(r"\1", text)


def punctuation_of(coordinates: str) -> str:
    """Return a box or a point without its digits and spaces, which leaves the syntax that it is written in."""
    return re.sub(rf"{_NUMBER}|\s", "", coordinates)


def label_at(text: str, start: int, by_line: bool = False) -> str:
    """Return the label of the box that begins at `start`.

    That is the label of the JSON object around the box, or else the last marked name before it. With `by_line`, which
    is for lists of objects, it can also be the start of the box's line.
    """
    after = _LABEL_AFTER.match(text, start)
    if by_line and after:  # PaliGemma writes the label after the box
        return " ".join(after[1].split())
    opening = start
    for _ in range(3):  # a label that comes first may contain a brace
        opening = text.rfind("{", 0, opening)
        if opening < 0:
            break
        with suppress(ValueError, RecursionError):
            around, end = json.JSONDecoder().raw_decode(text, opening)
            if end > start:
                return " ".join(str(around.get("label", "")).split())
    last_name = max(text.rfind("<|object_ref_start|>", 0, start), text.rfind("<ref>", 0, start), 0)
    name = _NAME.match(text, last_name)
    if name:
        return " ".join(name[1].split())
    line = " ".join(text[text.rfind("\n", 0, start) + 1 : start].split())
    return line if by_line and not line.endswith('":') else ""


def _found(text: str, frame: Frame, by_line: bool) -> Iterator[tuple[re.Match[str], Box]]:
    """Yield each group of numbers that may be a box or a point, with that box in the original's pixels."""
    for match in _COORDINATES.finditer(text):
        yield match, frame.to_original(Box(label_at(text, match.start(), by_line), _numbers(match[0])))


def _numbers(coordinates: str) -> tuple[float, ...]:
    return tuple(map(float, re.findall(_NUMBER, coordinates)))


def _are_coordinates(written: str, frame: Frame, is_trained_form: Callable[[str], bool] | None) -> bool:
    """Return whether a group of numbers in a sentence is a box or a point, and not some other numbers."""
    if written.startswith("<"):  # tokens such as <box> have no other meaning
        return True
    numbers = _numbers(written)
    limits = frame.scale[::-1] if frame.y_first else frame.scale
    if is_trained_form is None:
        return all(number <= limit * _MOST_OVERSHOOT for number, limit in zip(numbers[:2], limits, strict=True))
    # Clipping also puts the corners in order, so numbers that are out of order do not pass.
    return is_trained_form(written) and Box("", numbers).clipped(*limits).corners == numbers

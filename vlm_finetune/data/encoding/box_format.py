"""Writes boxes as text in the convention of each model family, scaled to the image as the model sees it."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from vlm_finetune.data.boxes import DETECT, Box, Boxes, Frame, with_each
from vlm_finetune.data.encoding.box_answers import label_at, punctuation_of
from vlm_finetune.data.encoding.image_tokens import ImageTokens
from vlm_finetune.data.row import BadRow, MediaFile, Part, Row, Text, Turn
from vlm_finetune.models.spec import ModelSpec

NO_OBJECT = "[]"
_DEFAULT_QUESTION = re.compile(rf"{DETECT}: (.+)\.")


@dataclass(frozen=True)
class Convention:
    """Describes the way in which a model family writes boxes and points."""

    scale: int | None
    """The number that stands for the image's whole width or height. None means pixels of the resized image."""
    item: str
    """The format of one object in a list.

    Its fields are `label`, `quoted` (the label as JSON), `place` (the box as in a sentence) and `padded` (the bare
    numbers with three digits each).
    """
    is_json: bool = False
    y_first: bool = False
    box: str = "[{}, {}, {}, {}]"
    point: str = "[{}, {}]"
    name: str = "{}"
    separator: str = "\n"
    """The text between the objects of a list that is not JSON."""
    question: str | None = None
    """How the model's authors ask for all objects of some classes. Its field is the list of the classes."""
    class_separator: str = ", "

    @property
    def description(self) -> str:
        order = "top, left, bottom, right" if self.y_first else "left, top, right, bottom"
        scale = f"from 0 to {self.scale} across" if self.scale else "in the pixels of"
        return f"{order}, {scale} the image as the processor gives it to the model"


_QWEN_JSON = '{{"bbox_2d": {place}, "label": {quoted}}}'
# This is the question of Qwen's evaluation on ODinW. PaliGemma's is from Google's guide to its prompts.
_QWEN_QUESTION = (
    'Locate every instance that belongs to the following categories: "{}". Report bbox coordinates in JSON format.'
)
# Saved runs name their convention, so the form of its boxes never changes.
CONVENTIONS = {
    # This is for models that were taught none. With three digits each, a digit's position says what it is worth.
    "plain": Convention(999, "{label} {padded}"),
    "gemma": Convention(1000, '{{"box_2d": {place}, "label": {quoted}}}', is_json=True, y_first=True),
    "internvl": Convention(
        1000,
        "<ref>{label}</ref>{place}",
        box="<box>[[{}, {}, {}, {}]]</box>",
        point="<box>[[{}, {}]]</box>",
        name="<ref>{}</ref>",
    ),
    "lfm2": Convention(1, '{{"label": {quoted}, "bbox": {place}}}', is_json=True),
    "lfm2.5": Convention(1000, '{{"image_id": 0, "bbox_2d": {place}, "label": {quoted}}}', is_json=True),
    "llava": Convention(1, "{label} {place}"),
    "paligemma": Convention(
        1023,
        "{place} {label}",
        y_first=True,
        box="<loc{:0>4}>" * 4,
        point="<loc{:0>4}>" * 2,
        separator=" ; ",
        question="detect {}",
        class_separator=" ; ",
    ),
    "qwen2": Convention(
        1000,
        "<|object_ref_start|>{label}<|object_ref_end|>{place}",
        box="<|box_start|>({},{}),({},{})<|box_end|>",
        point="<|box_start|>({},{})<|box_end|>",
        name="<|object_ref_start|>{}<|object_ref_end|>",
    ),
    "qwen2.5": Convention(None, _QWEN_JSON, is_json=True, question=_QWEN_QUESTION),
    "qwen3": Convention(1000, _QWEN_JSON, is_json=True, question=_QWEN_QUESTION),
}


class BoxFormat:
    """Writes the boxes of a row for one model, and recognises that model's way of writing them."""

    def __init__(self, spec: ModelSpec, image_tokens: ImageTokens | None) -> None:
        self._spec, self._image_tokens = spec, image_tokens
        self.name = spec.box_convention

    @property
    def convention(self) -> Convention:
        return CONVENTIONS[self.name]

    def written(self, row: Row) -> Row:
        """Return the row with each `Boxes` part, and the default question for them, in this model's convention."""
        if self.convention.question and self._spec.family_table >= 3:
            row = self._with_own_question(row)
        return with_each(row, self._written_turn)

    def _with_own_question(self, row: Row) -> Row:
        def reworded(part: Part) -> Part:
            asked = isinstance(part, Text) and _DEFAULT_QUESTION.fullmatch(part.text)
            if not (asked and self.convention.question):
                return part
            return Text(self.convention.question.format(asked[1].replace(", ", self.convention.class_separator)))

        turns = (replace(turn, parts=tuple(map(reworded, turn.parts))) for turn in row.turns)
        return replace(row, turns=tuple(turns), rejected=row.rejected and self._with_own_question(row.rejected))

    def is_list(self, text: str) -> bool:
        """Return whether a text begins as this model's lists of objects do."""
        item = self._item(Box("\ue001", (0,) * 4))
        pattern = re.escape(item).replace("\ue001", ".+").replace(r"0\.000", "0").replace("000", r"\d{3}")
        pattern = pattern.replace("0", r"[\d.]+")
        return bool(re.match(rf"\[{pattern}" if self.convention.is_json else rf"{pattern}(\n|$)", text.strip()))

    def is_trained_form(self, place: str, lengths: Collection[int], in_list: bool) -> bool:
        """Tell whether a box or a point is written as training wrote them.

        `lengths` contains 4 if training had boxes and 2 if it had points. `in_list` says that `place` stands in a list
        of objects, where some conventions write bare numbers.
        """
        forms = {punctuation_of(self._coordinates(Box("", (0,) * length))) for length in lengths}
        return in_list or punctuation_of(place) in forms

    def frame(self, image: MediaFile) -> Frame:
        """Return the model's coordinate frame for this image, after the processor's margins and crops."""
        spec, convention = self._spec, self.convention
        if self._image_tokens is None:
            raise BadRow(f"it has boxes, and {spec.name} reads only text. Choose a vision --model.")
        given = self._image_tokens.at_budget(image)
        padded = self._image_tokens.fitting.padded_size((given.width, given.height))
        width, height = self._image_tokens.accepted_size(*padded)
        width, height = spec.family.visible_size(spec.processor, width, height)
        side = convention.scale
        scale = (side, side) if side else spec.family.box_frame(spec.processor, width, height)
        assert scale, "a convention in pixels is for a family that resizes"
        seen = width * image.width / given.width, height * image.height / given.height
        return Frame((image.width, image.height), seen, scale, convention.y_first)

    def _written_turn(self, row: Row, turn: Turn) -> Turn:
        parts = (self._written(part, row.images) if isinstance(part, Boxes) else part for part in turn.parts)
        return _with_labels(replace(turn, parts=tuple(parts)))

    def _written(self, part: Boxes, images: Sequence[MediaFile]) -> Boxes:
        if part.form == "name":
            return replace(part, text=self.convention.name.format(part.boxes[0].label))
        frame = self.frame(images[part.boxes[0].image if part.boxes else 0])
        # Objects are sorted from the top down. A model can learn that order, and not the order of the labelling.
        ordered = sorted(part.boxes, key=lambda box: (box.corners[1], box.corners, box.label))
        shown = [frame.to_model(box) for box in ordered if not box.ignored and frame.shows(box)]
        if part.form == "list":
            items = list(map(self._item, shown))
            lines = self.convention.separator.join(items) or NO_OBJECT
            text = f"[{', '.join(items)}]" if self.convention.is_json else lines
        elif shown:
            text = self._coordinates(shown[0])
        else:
            raise BadRow(f"its box lies outside the square that {self._spec.name} crops from the image.")
        return replace(part, text=text, frame=frame)

    def _item(self, box: Box) -> str:
        """Write one object of a list."""
        padded = " ".join(f"{number:03.0f}" for number in box.corners)
        quoted = json.dumps(box.label, ensure_ascii=False)
        return self.convention.item.format(label=box.label, quoted=quoted, place=self._coordinates(box), padded=padded)

    def _coordinates(self, box: Box) -> str:
        """Write the numbers of one box or point."""
        decimals = 3 if self.convention.scale == 1 else 0
        numbers = (f"{number:.{decimals}f}" for number in box.corners)
        return (self.convention.point if box.is_point else self.convention.box).format(*numbers)


def _with_labels(turn: Turn) -> Turn:
    """Give each box in a sentence the label that `label_at` would find for it in a model's answer."""
    parts, text, start = list(turn.parts), turn.text, 0
    for number, part in enumerate(parts):
        if isinstance(part, Boxes) and part.form == "box":
            parts[number] = replace(part, boxes=(replace(part.boxes[0], label=label_at(text, start)),))
        start += len(part.text) if isinstance(part, Text) else 0
    return replace(turn, parts=tuple(parts))

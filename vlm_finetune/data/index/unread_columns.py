"""Finds unread columns whose values show that they change the task, such as options, a box or a span of a video.

One row can fit a rule by chance. So each rule must hold in most rows of a sample that have its columns.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.boxes import box_parts
from vlm_finetune.data.column_names import IMAGE_ROOT, PREDICTION, chosen_names, plain_name
from vlm_finetune.data.layouts.values import is_empty, looks_like_image, parsed_if_like
from vlm_finetune.data.row import Row, VideoFile
from vlm_finetune.data.sources.base import SPLIT_WORDS
from vlm_finetune.data.sources.folder_splits import has_both_sides

SAMPLED_ROWS = 100
_OWN_COLUMNS = {IMAGE_ROOT, PREDICTION, "confidence", "probabilities", "field_confidence"}
_NUMBER = r"-?\d+(?:\.\d*)?(?:e-?\d+)?"
_HAS_NUMBERS = re.compile(rf"{_NUMBER}\D{{1,12}}\d|<loc\d")
_NUMBERED_NAME = re.compile(r"(.*?)(\d+|(?<=[_.])[a-j]|first|second)(\D*)")
_SIDES = {"0", "1", "2", "-1", "a", "b", "left", "right", "first", "second", "tie", "true", "false"}
_SLACK = 1.02
_FLAGS = {"true": "train", "1": "train", "false": "test", "0": "test"}
"""The two sides of a column such as `is_valid`. It does not matter which is which."""
_REQUEST = re.compile(r"(?s).*[?\uff1f]|(Name|Describe|Count|Find|List|Read|Identify|Tell|Give|Locate|Explain) \w+ .*")
SPLITS = "the names of splits, so held-out rows would be trained"


@dataclass(frozen=True)
class Example:
    """Contains one row, with its images found, and the unread values of its record by their dotted names."""

    row: Row
    unread: dict[str, Any]

    @classmethod
    def of(cls, row: Row, unread: dict[str, Any], settings: DataSettings) -> "Example":
        """Open the nested values in `unread`, and leave out the keys that the user has named for another purpose."""
        named = {*chosen_names(settings.ignore_keys), *chosen_names(settings.group_column), *_OWN_COLUMNS}
        cells = (cell for name, value in unread.items() for cell in _leaves(name, value))
        return cls(row, {name: value for name, value in cells if named.isdisjoint(_name_parts(name))})


Columns = tuple[str, ...]
Rule = Callable[[Columns, Sequence[Example]], bool]


def unread_task(examples: Sequence[Example], settings: DataSettings) -> tuple[Columns, str] | None:
    """Return the first unread columns that change the task, and what they seem to be. Return None if none do."""
    names = list(dict.fromkeys(name for example in examples for name in example.unread))
    singles: list[Columns] = [(name,) for name in names]
    rules: list[tuple[Rule, list[Columns], str]] = [
        (_are_options, [*_siblings(names), *singles], "the options among which the answer chooses"),
        (_are_a_box, [*singles, *_neighbours(names, 4)], "a box on the image"),
        (_is_a_rotation, singles, "the angles by which its boxes are turned"),
        (_are_a_span, [*singles, *_neighbours(names, 2)], "a span of the video, which is shown whole"),
        (_is_a_frame_rate, singles, "the rate of a video's frames. For that, name the images' column video"),
        (_are_own_text, singles, "each row's own question or text"),
    ]
    if _has_rival_answer(names, settings):
        rules.append((_choose_a_winner, [*singles, *_siblings(names)], "the choice of the better answer"))
    for rule, candidates, meaning in rules:
        for columns in candidates:
            having = [example for example in examples if example.unread.keys() >= {*columns[:4]}]
            if having and rule(columns, having):
                return columns, meaning
    return None


class SplitColumns:
    """Finds an unread column that marks some rows for training and others as held out. It must see all rows."""

    def __init__(self) -> None:
        self._values: dict[str, set[str]] = defaultdict(set)

    def see(self, unread: dict[str, Any]) -> None:
        """Take note of one record's unread values."""
        for name, value in unread.items():
            if isinstance(value, str | int) and len(text := str(value).strip().lower()) <= len("validation"):
                if text in SPLIT_WORDS:
                    self._values[name].add(text)
                elif text in _FLAGS and re.search(r"(^|\.)is_?(train|val|test)", plain_name(name)):
                    self._values[name].add(_FLAGS[text])

    def found(self) -> tuple[Columns, str] | None:
        """Return such a column and what it means, or None."""
        return next((((name,), SPLITS) for name, words in self._values.items() if has_both_sides(words)), None)


def _most(fitting: Iterable[object], examples: Sequence[Example]) -> bool:
    """Return whether there are true values for more than half of the examples."""
    return 2 * sum(map(bool, fitting)) > len(examples)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each cell that is not empty, also from JSON text and nested objects."""
    value = parsed_if_like(value, r"[\[{]")
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        keys = dict.fromkeys(key for item in value for key in item)
        value = {key: [item[key] for item in value if item.get(key) is not None] for key in keys}
    if isinstance(value, dict) and not looks_like_image(value) and name.count(".") < 4:
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif not is_empty(value) and value != []:
        yield name, value


def _name_parts(name: str) -> set[str]:
    return set(map(plain_name, [name, *name.split(".")]))


def _siblings(names: Sequence[str]) -> list[Columns]:
    """Return the groups of names that differ only in a number or a letter, such as a0, a1 and a2."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        if found := _NUMBERED_NAME.fullmatch(plain_name(name)):
            groups[found[1], found[3]].append(name)
    return [tuple(group) for group in groups.values() if len(group) > 1]


def _neighbours(names: Sequence[str], count: int) -> list[Columns]:
    """Return each run of `count` adjacent columns, without the ids."""
    names = [name for name in names if not re.search(r"(^|[_.]|[a-z](?=I))(id|Id|ID|idx|index)$|^qid$", name)]
    return [tuple(names[start : start + count]) for start in range(len(names) - count + 1)]


def _values(example: Example, columns: Columns) -> list[Any]:
    """Return the items of one column that has a list, or else one value for each column."""
    values = [example.unread[name] for name in columns if name in example.unread]
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _numbers(value: Any) -> list[float]:
    """Return all numbers in a value, with a time such as 1:30 in seconds. Return none if it has anything else."""
    if isinstance(value, list):
        inner = list(map(_numbers, value))
        return [number for numbers in inner for number in numbers] if all(inner) else []
    text = "" if isinstance(value, bool | dict | bytes) else str(value).strip(" ()")
    if re.fullmatch(r"\d+(:\d\d){1,2}(\.\d+)?", text):
        return [sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))]
    words = re.split(r"[\s,;]+", text)
    return list(map(float, words)) if all(re.fullmatch(_NUMBER, word) for word in words) else []


def _number_groups(example: Example, columns: Columns, size: int) -> list[list[float]]:
    """Return the columns' numbers in groups of `size`, one for each object. Return none if they have another shape."""
    values = [example.unread[name] for name in columns]
    if len(columns) == size:
        by_column = list(map(_numbers, values))
        is_table = len(set(map(len, by_column))) == 1
        return list(map(list, zip(*by_column, strict=True))) if is_table else []
    items = [values[0]] if len(_numbers(values[0])) == size or not isinstance(values[0], list) else values[0]
    groups = list(map(_numbers, items))
    return groups if all(len(group) == size for group in groups) else []


def _are_options(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether most answers are the number or the letter of one of these values, which the question lacks."""

    def is_chosen(example: Example) -> bool:
        answer, options = (example.row.answer or "").strip(" ().").lower(), _values(example, columns)
        is_a_count = answer.isdecimal() and re.search(r"(?i)^\s*count|how many|number of", example.row.question)
        if is_a_count or not re.fullmatch(r"\d\d?|[a-j]", answer):
            return False
        if len(options) == 1 and isinstance(options[0], str):  # such as "A. red B. blue", or "red|blue"
            options = list(filter(None, map(str.strip, re.split(r"(?:^|\s)\(?[A-J][.):]\s|\|", options[0]))))
        position = int(answer) if answer.isdecimal() else ord(answer) - ord("a")
        is_text = all(not isinstance(option, dict | list) and not looks_like_image(option) for option in options)
        is_shown = all(str(option) in example.row.question for option in options)
        return len(options) > 1 and is_text and position <= len(options) and not is_shown

    are_all_numbers = all(_numbers(_values(example, columns)) for example in examples)
    is_asked = len({example.row.question for example in examples}) > 1
    return _most(map(is_chosen, examples), examples) and (is_asked or not are_all_numbers)


def _are_a_box(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether these are four numbers inside the image, in rows that show no box in any other way."""

    def boxes_of(example: Example) -> list[tuple[list[float], int, int]]:
        row, groups = example.row, _number_groups(example, columns, 4)
        if not (groups and row.images) or any(box_parts(row.turns)) or _repeats_them(row, groups[0]):
            return []
        width, height = row.images[0].width, row.images[0].height
        fit = all(min(box) >= -1 and max(box) <= _SLACK * max(width, height) + 1 for box in groups)
        return [(box, width, height) for box in groups if fit]

    by_row = list(map(boxes_of, examples))
    if not _most(by_row, examples):
        return False
    boxes = [box for of_row in by_row for box in of_row]
    largest = max(max(box) for box, _, _ in boxes)
    if largest <= _SLACK:
        is_relative = any(number % 1 for box, _, _ in boxes for number in box)
        boxes = [(box, 1, 1) for box, _, _ in boxes if is_relative]
    if not any(max(box) > 0.1 * min(width, height) for box, width, height in boxes):
        return False
    # Any four small numbers fit inside an image. Separate columns must also be corners, or be named as coordinates.
    names = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]", " ", name).lower() for name in columns)
    are_named = all(re.search(rf"\b(c?{axis}(\d|min|max|c|center)?|{side})\b", names) for axis, side in _AXES)
    are_corners = all(box[0] < box[2] and box[1] < box[3] and box[2:] != [w, h] for box, w, h in boxes)
    all_vary = all(len({box[place] for box, _, _ in boxes}) > 1 for place in range(4))
    has_size = any(box[place : place + 2] == [w, h] for box, w, h in boxes for place in range(3))
    return len(columns) == 1 or (not has_size and (are_named or (are_corners and all_vary)))


_AXES = (("x", "left"), ("y", "top"))


def _repeats_them(row: Row, numbers: Sequence[float]) -> bool:
    """Return whether the row's text has these numbers already, or has coordinates that were probably made from them."""
    text = " ".join(
        [*(turn.text for turn in row.turns), *(call.arguments for turn in row.turns for call in turn.calls)]
    )
    has_coordinates = re.search(rf"[\[(>]\s*{_NUMBER}\s*,\s*{_NUMBER}|<loc\d", text)
    return bool(has_coordinates) or set(numbers) <= set(map(float, re.findall(_NUMBER, text)))


def _is_a_rotation(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether this column has an angle for each box, and some box is rotated."""
    is_an_angle = re.search(r"(^|[_.])(rotation|angle|theta)$", plain_name(columns[0]))
    with_boxes = (each for each in examples if any(box_parts(each.row.turns)))
    return bool(is_an_angle) and any(angle % 360 for each in with_boxes for angle in _numbers(_values(each, columns)))


def _are_a_span(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether these are a start and an end inside the row's video, and not the whole of it."""
    unit = 1000 if re.search(r"(^|[_.])ms$|milli", plain_name(columns[0])) else 1

    def cuts_of(example: Example) -> list[bool]:
        video = next((media for media in example.row.images if isinstance(media, VideoFile)), None)
        spans = [(start / unit, end / unit) for start, end in _number_groups(example, columns, 2)]
        if not video or _HAS_NUMBERS.search(example.row.answer or ""):
            return []
        fit = all(0 <= start < end <= _SLACK * video.seconds + 0.5 for start, end in spans)
        return [end - start < 0.9 * video.seconds for start, end in spans if fit]

    cuts = list(map(cuts_of, examples))
    is_a_length = any(re.search("duration|length|fps|count", name.lower()) for name in columns)
    return _most(cuts, examples) and any(map(any, cuts)) and not is_a_length


def _is_a_frame_rate(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether this is a frame rate beside several images, which are then read as stills with no times."""
    is_rate = plain_name(columns[0]) in ("fps", "sample_fps", "frame_rate")
    return is_rate and all(
        len(each.row.images) > 1 and not isinstance(each.row.images[0], VideoFile) for each in examples
    )


def _are_own_text(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether this column has a question for each row or a text for each box, while all rows are asked alike."""
    texts = [text for example in examples for text in _values(example, columns)]
    if len({example.row.question for example in examples}) > 1 or not all(type(text) is str for text in texts):
        return False
    if len(set(texts)) < 2 or all(text in examples[0].row.question for text in texts):
        return False
    if 2 * sum(bool(_REQUEST.fullmatch(text.strip())) for text in texts) > len(texts):
        return True
    has_boxes = all(any(box_parts(example.row.turns)) for example in examples)
    is_for_each_box = all(isinstance(example.unread[columns[0]], list) for example in examples)
    are_words = all(re.search(r"[^\W\d_]{2} +[^\W\d_]", text) and "/" not in text for text in texts)
    is_free_text = 2 * len(set(texts)) > len(texts) and not any(map(looks_like_image, texts))
    is_a_key = re.search(r"id$|url|date|time|_at$|path|file|name$|licen|user|author|counts", columns[0].lower())
    are_digests = all(re.fullmatch(r"[0-9a-f-]{8,}", text) and re.search("[a-f]", text) for text in texts)
    return has_boxes and not are_digests and is_free_text and (are_words or is_for_each_box) and not is_a_key


def _has_rival_answer(unread: Sequence[str], settings: DataSettings) -> bool:
    """Return whether the answer is one of several columns whose names do not say which is better, such as output_1."""
    answer = settings.answer_column
    if not answer or re.search("chosen|prefer|good|better|win|pos|correct", answer.lower()):
        return False
    others = [name.partition(".")[0] for name in unread]
    return bool(settings.rejected_column) or any(answer in group for group in _siblings([answer, *others]))


def _choose_a_winner(columns: Columns, examples: Sequence[Example]) -> bool:
    """Return whether this column names one of two sides, or these are two scores of which the second can be higher."""
    rows = [_values(example, columns) for example in examples]
    if len(columns) > 1:
        return all(map(_numbers, rows)) and any(a < b for row in rows for a, b in pairwise(_numbers(row)))
    words = {re.sub(r"\.0$|^(model|answer|response|output)[_ ]?", "", str(row[0]).strip().lower()) for row in rows}
    is_named = re.search("prefer|win|better|best|choice|label|chosen", columns[0].lower())
    is_an_id = not _neighbours(columns, 1)
    return words <= _SIDES and not is_an_id and (len(words) > 1 or bool(is_named))

"""Tells a user whose rows were not understood which keys the first row has, and which flags would read it."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vlm_finetune.data.column_names import ANSWERS, QUESTIONS, chosen_names, plain_name
from vlm_finetune.data.index.image_finder import locate
from vlm_finetune.data.layouts import Unrecognised, read_example
from vlm_finetune.data.layouts.messages import are_turns
from vlm_finetune.data.layouts.preference import pair_keys
from vlm_finetune.data.layouts.values import is_empty, looks_like_image
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.row import BadRow
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn

if TYPE_CHECKING:
    from vlm_finetune.data.index.reading import Reader

_MEDIA_NAME = re.compile(r"image|img|photo|picture|screenshot|video|audio|(^|[_.])(pic|frame|pdf)s?([_.]|$)")
_MEDIA_FILE = re.compile(r"\S+\.(mp4|avi|mov|mkv|webm|wav|mp3|flac|pdf|dcm|npy|nii|svg)", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(^|[_.])(id|idx|index|uuid|split|source|annotator|time|at|project|date|version)$")
_PROMPT = "Describe the image."


def first_row_advice(reader: "Reader") -> str:
    """Return a sentence with the first record's keys, followed by column flags that can read it, if any."""
    fields = _first_row(reader)
    if not fields:
        return ""
    advice = f"Its first row has the keys {', '.join(fields)[:500]}."
    try:
        if reader.purpose.row_kind == "pair" or pair_keys(fields, reader.settings):
            return advice  # the guessed flags would read only one side of a pair
        reading = read_example(fields, reader.settings, reader.for_training)
        if reading.row.turns[-1].role != "user" or not reader.for_training:
            return advice
        if reading.ignored:
            advice += f" These columns were not read: {', '.join(reading.ignored)[:500]}."
    except Unrecognised:
        pass
    except BadRow:
        return advice
    return advice + _suggestion_if_valid(reader, fields, _guessed_flags(reader, fields))


def require_images(reader: "Reader", is_trained_on: bool) -> None:
    """Report that no row has an image, although the model is a vision model.

    Raise UserError if the rows are for training, or if a column looks like unread media. Otherwise only warn.
    """
    settings, fields = reader.settings, _first_row(reader)
    if settings.image_column == "":
        return
    ignored = chosen_names(settings.ignore_keys)
    cells = {name: value for name, value in _leaves(fields) if plain_name(name) not in ignored}
    media = [name for name in cells if _MEDIA_NAME.search(plain_name(name)) or _is_media_file(cells[name])]
    cause = f"No row of {reader.source.name} has an image, and the model is a vision model."
    if not is_trained_on and not media:
        warn(f"{cause} Its first row has the keys {', '.join(fields)[:500]}.")
        return
    lines = [f"{cause} Its first row has the keys {', '.join(fields)[:500]}."]
    found = next((name for name in [*media, *cells] if _names_a_file(reader, cells[name])), None)
    if media:
        lines[0] += f" These look like images or other media, and were not read: {', '.join(media)}."
    tried = _suggestion_if_valid(reader, fields, {"image_column": found}) if found else ""
    if tried:
        lines.append(tried.strip())
    else:
        lines.append(
            "Name the column of the images' paths or ids with --image-column, and their folder with --image-root."
        )
    text_only = (
        "--image-column ''" if is_trained_on else f"--ignore-keys {','.join(name.split('.')[0] for name in media)}"
    )
    raise UserError("\n".join([*lines, f"If text alone is meant, pass {text_only}."]))


def _first_row(reader: "Reader") -> dict[str, Any]:
    """Return the fields of the first record that can be parsed, or an empty dict."""
    return next((record.fields for record in reader.source.records() if isinstance(record.fields, dict)), {})


def _leaves(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each cell that is not empty, also from nested objects."""
    for name, value in fields.items():
        if isinstance(value, dict) and not looks_like_image(value) and path.count(".") < 3:
            yield from _leaves(value, f"{path}{name}.")
        elif not is_empty(value) and value != []:
            yield path + name, value


def _is_media_file(value: Any) -> bool:
    return looks_like_image(value) or bool(
        isinstance(value, str) and len(value) < 1000 and _MEDIA_FILE.fullmatch(value)
    )


def _names_a_file(reader: "Reader", value: Any) -> bool:
    """Return whether a value is an image, or the name or id of an image file below an image root."""
    if looks_like_image(value) or not isinstance(value, str | int) or len(str(value)) > 200:
        return looks_like_image(value)
    roots = [reader.given_root] if reader.given_root else reader.source.image_roots
    return any(is_image_name(locate(str(value), root).name) for root in roots)


def _guessed_flags(reader: "Reader", fields: dict[str, Any]) -> dict[str, str]:
    """Return column settings that may read this record, guessed from its columns' names and values."""
    cells = dict(_leaves(fields))
    images = [name for name, value in cells.items() if looks_like_image(value)]
    flags = {"image_column": images[0]} if images else {}
    if chat := next((name for name, value in cells.items() if are_turns(value)), None):
        return flags | {"question_column": chat}
    texts = [name for name in cells if name not in images and not _BOOKKEEPING.search(plain_name(name))]
    texts = [name for name in texts if type(cells[name]) is str and not cells[name].isdecimal()] or texts

    def likeliest(names: list[str], usual: tuple[str, ...]) -> str | None:
        """Return the first name whose last part is one of the usual names."""
        return next((name for name in names if plain_name(name).rpartition(".")[2] in usual), None)

    question = likeliest(texts, QUESTIONS) or next((name for name in texts if str(cells[name]).endswith("?")), None)
    if question is None and len(texts) > 1 and reader.settings.prompt is None:
        question = texts[0]
    others = [name for name in texts if name != question] or [name for name in cells if name not in (question, *images)]
    flags |= {"question_column": question} if question else {"prompt": reader.settings.prompt or _PROMPT}
    return flags | ({"answer_column": likeliest(others, ANSWERS) or others[-1]} if others else {})


def _suggestion_if_valid(reader: "Reader", fields: dict[str, Any], flags: dict[str, Any]) -> str:
    """Return a line that suggests these flags if they can read the record. Otherwise return an empty string."""
    try:
        row = read_example(fields, replace(reader.settings, **flags), reader.for_training).row
    except BadRow:
        return ""
    if reader.for_training and row.answer is None:
        return ""
    words = shlex.join(word for name, value in flags.items() for word in ("--" + name.replace("_", "-"), value))
    return f"\nIf these are the right columns, add to your command: {words}"

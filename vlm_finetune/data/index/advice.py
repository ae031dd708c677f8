"""Tells a user whose rows were not understood what to do. Flags are suggested only after they have read the first rows.

Where no flags do, the advice shows the first record, and a `--transform` function to start from.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from vlm_finetune.data.column_names import ANSWERS, IMAGE_ROOT, PREDICTION, QUESTIONS, chosen_names, plain_name
from vlm_finetune.data.index.image_finder import MediaFinder, find_images, locate
from vlm_finetune.data.index.unread_columns import SPLITS, Example, unread_task
from vlm_finetune.data.layouts.messages import are_turns
from vlm_finetune.data.layouts.preference import pair_keys
from vlm_finetune.data.layouts.values import is_empty, looks_like_image
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.row import BadRow, Row, map_leaves
from vlm_finetune.data.sources import exact_json
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import visible, warn

if TYPE_CHECKING:
    from vlm_finetune.data.index.reading import Reader

TRIED_RECORDS = 10
_MEDIA_NAME = re.compile(r"image|img|photo|picture|screenshot|video|audio|(^|[_.])(pic|frame|pdf)s?([_.]|$)")
_MEDIA_FILE = re.compile(r"\S+\.(mp4|avi|mov|mkv|webm|wav|mp3|flac|pdf|dcm|npy|nii|svg)", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(^|[_.])(id|idx|index|uuid|split|source|annotator|time|at|project|date|version)$|width$|height$"
    rf"|^({IMAGE_ROOT}|{PREDICTION}|confidence)$"
)
_PROMPT = "Describe the image."


def first_row_advice(reader: "Reader") -> str:
    """Return the first record's keys, and then flags that read the first rows, or else a transform to start from."""
    fields = _first_row(reader)
    if not fields:
        return ""
    advice = f"Its first row has the keys {', '.join(fields)[:500]}."
    if _is_understood(reader):
        return advice
    with suppress(BadRow):
        if reader.purpose.row_kind != "pair" and not pair_keys(fields, reader.settings):  # flags would read one side
            for flags in _guessed_flags(reader, fields):
                if suggestion := _tried(reader, flags):
                    return f"{advice}\n{suggestion}"
    return f"{advice}\n{transform_advice(reader)}"


def transform_advice(reader: "Reader") -> str:
    """Return the first record, and a function that the user can change to read such records."""
    fields = _first_row(reader)
    image = next((name for name, value in fields.items() if looks_like_image(value, or_pdf=True)), None)
    shortened = map_leaves(fields, lambda value: "..." if len(str(value)) > 200 or isinstance(value, bytes) else value)
    return "\n".join(
        [
            f"The first record is: {visible(exact_json.dump(shortened)[:600])}",
            "To read such records, complete this function in rows.py, and pass --transform rows.py:to_row",
            "    def to_row(record):",
            f'        return {{"image": {f"record[{image!r}]" if image else "..."}, "question": ..., "answer": ...}}',
        ]
    )


def refuse_unread_task(reader: "Reader", columns: list[str], meaning: str, row: Row) -> UserError:
    """Return the error for unread columns that change the task. `row` is what would be trained without them."""
    keys = ",".join(dict.fromkeys(name.rpartition(".")[2] for name in columns))
    if meaning == SPLITS:
        advice = "Give each split a file of its own, or pass a --transform that returns None for each held-out record."
    else:
        advice = f"Without them, the first row is:\n{_shown(row)}\n{transform_advice(reader)}"
    return UserError(
        f"{reader.source.name} has columns that are not read, and that change the task: {', '.join(columns)}. "
        f"The values look like {meaning}.\n{advice}\nTo go on without them, pass --ignore-keys {shlex.quote(keys)}"
    )


def require_images(reader: "Reader", is_trained_on: bool) -> None:
    """Report that no row has an image, although the model is a vision model.

    Raise UserError if the rows are for training, or if a column looks like unread media. Otherwise only warn.
    """
    settings, fields = reader.settings, _first_row(reader)
    if settings.image_column == "":
        return
    ignored = chosen_names(settings.ignore_keys)
    cells = {name: value for name, value in _cells(fields).items() if plain_name(name) not in ignored}
    media = [name for name in cells if _MEDIA_NAME.search(plain_name(name)) or _is_media_file(cells[name])]
    cause = f"No row of {reader.source.name} has an image, and the model is a vision model."
    if not is_trained_on and not media:
        warn(f"{cause} Its first row has the keys {', '.join(fields)[:500]}.")
        return
    lines = [f"{cause} Its first row has the keys {', '.join(fields)[:500]}."]
    if media:
        lines[0] += f" These look like images or other media, and were not read: {', '.join(media)}."
    found = (name for name in dict.fromkeys([*media, *cells]) if _names_a_file(reader, cells[name]))
    tried = next(filter(None, (_tried(reader, {"image_column": name}) for name in found)), None)
    if media and not tried:
        lines.append(
            "If one has the images' paths or ids, name it with --image-column, and their folder with --image-root."
        )
    lines.append(tried or transform_advice(reader))
    text_only = (
        "--image-column ''" if is_trained_on else f"--ignore-keys {','.join(name.split('.')[0] for name in media)}"
    )
    raise UserError("\n".join([*lines, f"If text alone is meant, pass {text_only}."]))


def _first_row(reader: "Reader") -> dict[str, Any]:
    """Return the fields of the first record that can be parsed, or an empty dict."""
    return next((record.fields for record in reader.source.records() if isinstance(record.fields, dict)), {})


def _is_understood(reader: "Reader") -> bool:
    """Return whether the first record gives a whole row, so that its fault lies elsewhere, such as in its image."""
    record = next(record for record in reader.source.records() if isinstance(record.fields, dict))
    _, reading = next(reader.entries(record))
    return not isinstance(reading, BadRow) and not (_needs_answer(reader) and reading.row.turns[-1].role == "user")


def _needs_answer(reader: "Reader") -> bool:
    return reader.for_training and reader.purpose.needs_answer


def _cells(fields: dict[str, Any], path: str = "") -> dict[str, Any]:
    """Return the cells that a column flag can name, by their dotted names. Empty ones are left out."""
    cells: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, dict) and not looks_like_image(value) and path.count(".") < 3:
            cells |= _cells(value, f"{path}{name}.")
        elif not is_empty(value) and value != []:
            cells[path + name] = value
    return cells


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


def _guessed_flags(reader: "Reader", fields: dict[str, Any]) -> Iterator[dict[str, str]]:
    """Yield column settings that may read this record, from its columns' names and values. The likeliest come first."""
    cells = _cells(fields)
    images = [name for name, value in cells.items() if looks_like_image(value, or_pdf=True)]
    flags = {"image_column": images[0]} if images else {}
    chat = next((name for name, value in cells.items() if are_turns(value)), None)
    others = [name for name in cells if name not in (*images, chat) and not _BOOKKEEPING.search(plain_name(name))]
    texts = [name for name in others if type(cells[name]) is str and not re.fullmatch(r"[-\d\s.]+", cells[name])]

    def named(names: list[str], usual: tuple[str, ...]) -> str | None:
        """Return the first name whose last part is one of the usual names."""
        return next((name for name in names if plain_name(name).rpartition(".")[2] in usual), None)

    question = chat or named(texts, QUESTIONS) or next((name for name in texts if cells[name].endswith("?")), None)
    if question is None and len(texts) == len(others) == 2 and reader.settings.prompt is None:
        question = texts[0]
    flags |= {"question_column": question} if question else {"prompt": reader.settings.prompt or _PROMPT}
    others, texts = ([name for name in names if name != question] for names in (others, texts))
    # Among several texts or numbers, nothing shows which is the answer. A list or an object is rarely the answer.
    candidates = texts or [name for name in others if len(others) == 1 and not isinstance(cells[name], list | dict)]
    answer = named(others, ANSWERS) or (candidates[0] if len(candidates) == 1 else None)
    if chat:
        yield flags
    if answer and chat:
        yield {"answer_column": answer}
    if answer:
        yield flags | {"answer_column": answer}
    yield flags


def _tried(reader: "Reader", flags: dict[str, Any]) -> str | None:
    """Return a suggestion of these flags with the row that they give, or None unless they read the first records."""
    trial = replace(reader, settings=replace(reader.settings, **flags, fetch_urls=False))
    examples = []
    try:
        with TemporaryDirectory() as folder:
            finder = MediaFinder(trial.settings, Path(folder))
            for whole in islice(trial.source.records(), TRIED_RECORDS):
                for record, reading in trial.entries(whole) if isinstance(whole.fields, dict) else ():
                    if isinstance(reading, BadRow):
                        return None
                    if any(media.source == reading.row.answer for media in reading.row.references):
                        return None
                    is_remote = any("://" in str(media.source)[:10] for media in reading.row.references)
                    row = reading.row if is_remote else find_images(record, reading, finder)
                    examples.append(Example.of(row, reading.unread, trial.settings))
    except (BadRow, UserError):
        return None
    if _needs_answer(reader) and not all(example.row.answer for example in examples):
        return None
    if not examples or (reader.for_training and unread_task(examples, trial.settings)):
        return None
    new = {name: value for name, value in flags.items() if getattr(reader.settings, name) != value}
    words = shlex.join(word for name, value in new.items() for word in ("--" + name.replace("_", "-"), value))
    return (
        f"These flags give this first row:\n{_shown(examples[0].row)}\nIf that is right, add to your command: {words}"
    )


def _shown(row: Row) -> str:
    """Return a row's turns as indented lines, each cut to a readable length."""
    lines = []
    for turn in row.turns[-4:]:
        media = "[image] " * len(turn.media[:8])
        lines.append(f"    {turn.role}: {media}{' '.join(visible(turn.text).split())[:200]}")
    return "\n".join(lines)

"""From a record's columns to an Example. A new layout is one file and a line in this table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts import alpaca, columns, completion, document
from vlm_finetune.data.layouts.messages import TurnList
from vlm_finetune.data.layouts.placing import place_images
from vlm_finetune.data.layouts.values import Cells, images_in, looks_like_image, text_of, unpacked
from vlm_finetune.data.row import BadRow, Part, Row, Text, Turn
from vlm_finetune.data.sources.column_names import CHATS, IMAGE_ROOT, IMAGES, PREDICTION, chosen_names, plain_name

# Each has matches(cells, settings) and read(cells, settings). The first that matches a row reads it.
LAYOUTS: dict[str, Any] = {
    **{name: TurnList(names) for name, names in CHATS.items()},
    "completion": completion,
    "alpaca": alpaca,
    "text": document,
    "columns": columns,
}
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Reading:
    row: Row
    """Its images are references still, and it has no location."""
    layout: str
    columns: tuple[str, ...]
    """Those that were read, as the data spells them."""
    unused_prediction: bool = False
    """It has a `prediction` that differs from its answer."""


def read_example(fields: dict[str, Any], settings: DataSettings, learns_predictions: bool = True) -> Reading:
    cells = Cells(fields)
    layout = _layout_of(cells, settings)
    turns = LAYOUTS[layout].read(cells, settings)
    if turns[0].role == "document":
        row = place_images(turns, [] if layout == "text" else _images(cells, settings))
        return Reading(row, layout, (*cells.read,))
    _refuse_what_cannot_be_trained(cells, turns)
    if turns[0].role != "system" and (system := cells.take(cells.first(["system", "system_prompt"]))) is not None:
        turns.insert(0, Turn.of("system", text_of(system, "system")))
    turns = _with_answer(turns, cells, settings, learns_predictions)
    after_text = settings.prompt_first and layout not in ("messages", "conversations", "completion")
    row = _with_question(place_images(turns, _images(cells, settings), after_text), cells, layout, settings)
    prediction = cells.peek(PREDICTION)
    unused = prediction is not None and text_of(prediction, PREDICTION) != turns[-1].text
    return Reading(row, layout, tuple(dict.fromkeys(cells.read)), unused)


def divided(fields: dict[str, Any], settings: DataSettings) -> list[dict[str, Any]]:
    """The rows that a record stands for: one for each caption in a list, or for each question where that is asked."""
    wanted = ("texts",) if settings.one_row_per_question else ()
    for name, value in fields.items():
        if plain_name(name) in wanted and isinstance(pairs := unpacked(value, name), list) and pairs:
            return [fields | {name: [pair]} for pair in pairs]
        is_list = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
        if is_list and plain_name(name) in ("caption", "captions"):
            cells = Cells(fields)
            if _layout_of(cells, settings) == "columns" and columns.column_roles(cells, settings)[1] == plain_name(
                name
            ):
                return [fields | {name: caption} for caption in value]
    return [fields]


def _layout_of(cells: Cells, settings: DataSettings) -> str:
    if settings.layout != "auto":
        return settings.layout
    if cells.first([settings.question_column]):
        return "columns"
    for name, layout in LAYOUTS.items():
        if layout.matches(cells, settings):
            return name
    raise BadRow(
        f"its columns ({', '.join(cells.fields)[:300]}) are no known layout. "
        "Name them with --image-column, --question-column and --answer-column."
    )


def _refuse_what_cannot_be_trained(cells: Cells, turns: list[Turn]) -> None:
    if column := next((name for name in _OTHER_MEDIA if name in cells and cells.peek(name)), None):
        raise BadRow(f"it has {column}, and only text and images can be trained.")
    if cells.peek("objects") and any(tag in turn.text for turn in turns for tag in ("<bbox>", "<ref-object>")):
        raise BadRow("it has <bbox> or <ref-object> tags to be filled from objects. Write the boxes into the text.")
    if not any(turn.role == "user" for turn in turns):
        raise BadRow("it has no user turn.")


def _with_answer(turns: list[Turn], cells: Cells, settings: DataSettings, learns_predictions: bool) -> list[Turn]:
    """The closing answer may stand in a column of its own, whatever the layout."""
    last = turns[-1]
    question = turns[:-1] if last.role == "assistant" else turns
    is_answered = last.role == "assistant" and (last.text.strip() or last.parts != (Text(last.text),))
    names = [] if is_answered else ["answer", "response", *([PREDICTION] if learns_predictions else [])]
    taken = set(map(plain_name, cells.read))
    for name in [cells.first([settings.answer_column]), *names]:
        if name not in taken and cells.peek(name) is not None:
            return [*question, Turn.of("assistant", text_of(cells.take(name), "answer"))]
    return turns if is_answered else question


def _with_question(row: Row, cells: Cells, layout: str, settings: DataSettings) -> Row:
    turns = list(row.turns)
    is_plain = layout in ("columns", "alpaca")
    asking = [number for number, turn in enumerate(turns) if turn.role == "user"]
    if any(turns[number].text.strip() for number in (asking[-1:] if is_plain else asking)):
        return row
    if settings.prompt is None:
        if not is_plain and row.references and not any(Text("") in turns[number].parts for number in asking):
            return row  # the image is the whole question
        raise BadRow(
            f"it has no question (its columns: {', '.join(cells.fields)[:300]}). "
            "Pass --prompt with the instruction for such rows, or --question-column."
        )
    turn = turns[number := asking[-1 if is_plain else 0]]
    turns[number] = asking_about(turn.media, settings.prompt, settings.prompt_first)
    return replace(row, turns=tuple(turns))


def asking_about(media: Sequence[Part], question: str, question_first: bool) -> Turn:
    return Turn.of("user", *((question, *media) if question_first else (*media, question)))


def _images(cells: Cells, settings: DataSettings) -> list[str | bytes]:
    if settings.image_column == "":
        return []
    names = [name for name in chosen_names(settings.image_column) if name in cells]
    if not names:
        usual = [name for name in IMAGES if name in cells]
        names = [name for name in usual if name in IMAGES[:2] and cells.peek(name)][:1] or usual[:1]
    if not names:
        taken = {IMAGE_ROOT, PREDICTION, *map(plain_name, cells.read)}
        names = [name for name in cells.names() if name not in taken and looks_like_image(cells.peek(name))]
        if len(names) > 1:
            raise BadRow(f"its columns {', '.join(names)} all hold images. Pass --image-column with those to use.")
    return [image for name in names for image in images_in(cells.take(name), name)]

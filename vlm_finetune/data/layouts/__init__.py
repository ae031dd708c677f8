"""Turns a record's columns into a `Row`. To add a layout, write one file and add a line to `LAYOUTS`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import (
    ANSWER_LISTS,
    CHATS,
    DOCUMENTS,
    IMAGE_ROOT,
    IMAGES,
    PREDICTION,
    SYSTEMS,
    VIDEOS,
    chosen_names,
    plain_name,
)
from vlm_finetune.data.layouts import alpaca, choices, columns, completion, document, objects, unsupported_keys
from vlm_finetune.data.layouts.answers import donut_parses, listed_answers, question_of, read_answer
from vlm_finetune.data.layouts.calls import CALL_KEYS, PREDICTED_CALLS, in_order, take_calls, take_tools, with_tools
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.messages import TurnList, read_turns
from vlm_finetune.data.layouts.parts import are_parts, read_parts
from vlm_finetune.data.layouts.placing import place_images, with_pages
from vlm_finetune.data.layouts.values import images_in, looks_like_image, parsed_if_like, text_of, unpacked
from vlm_finetune.data.layouts.videos import place_videos, with_video_tags
from vlm_finetune.data.row import BadRow, Part, Row, Text, Turn

# A layout has `matches(cells, settings)` and `read(cells, settings)`. The first one that matches a record reads it.
LAYOUTS: dict[str, Any] = {
    **{name: TurnList(names) for name, names in CHATS.items()},
    "completion": completion,
    "objects": objects,
    "alpaca": alpaca,
    "text": document,
    "columns": columns,
}
PLAIN_LAYOUTS = ("columns", "alpaca", "objects")
_NUMBERED_IMAGE = re.compile(r"(?:image|img)(?:_path)?_?(\d\d?)(?:_path)?")


class NoQuestion(BadRow):
    """Raised when a record has no question, and --prompt gives none."""


@dataclass(frozen=True)
class Reading:
    """Contains the result of reading one record: its row, and which layout and columns were used."""

    row: Row
    """The row, whose images are still references and whose location is still empty."""
    layout: str
    columns: tuple[str, ...]
    """The columns that were read, as the data spells them."""
    ignored: tuple[str, ...]
    """The keys that have a value and were not read, in the record, its turns and their parts."""
    unused_prediction: bool = False
    """Whether the record has a `prediction` that differs from its answer."""
    unread: dict[str, Any] = field(default_factory=dict)
    """The values of `ignored`, apart from those that the user has asked to ignore."""


def read_example(
    fields: dict[str, Any], settings: DataSettings, for_training: bool = True, agree: Agree = lambda _, forms: forms
) -> Reading:
    """Read a record's fields as a row, by the first layout that matches. Raise BadRow if that fails.

    Args:
        for_training: Whether the row is trained on or scored. If it is only answered, its `prediction` is not taken
            as its answer, and marks on its answer are not checked.
        agree: Resolves an ambiguous value by the other records of the file. See `Agree`.
    """
    cells = Cells.of_row(fields, settings)
    layout = _layout_of(cells, settings)
    turns = LAYOUTS[layout].read(cells, settings)
    if turns[0].role == "document":
        row = place_images(turns, [] if layout == "text" else _images(cells, settings))
    else:
        row = _conversation(turns, cells, layout, for_training, agree).with_system(settings.system)
        row = row.with_suffix(settings.suffix)
    prediction = cells.peek(PREDICTION)
    unused = prediction is not None and row.answer not in (None, text_of(prediction, PREDICTION))
    return Reading(row, layout, (*cells.read,), (*dict.fromkeys(cells.ignored()),), unused, cells.unread_by_path())


def _conversation(turns: list[Turn], cells: Cells, layout: str, for_training: bool, agree: Agree) -> Row:
    """Complete a layout's turns with what other columns add: history, answer, options, media, boxes and tools."""
    settings, is_plain = cells.settings, layout in PLAIN_LAYOUTS
    question, answer = columns.column_roles(cells, settings) if is_plain else (None, None)
    is_guessed = for_training and settings.reading_version > 1 and not settings.answer_column
    if is_guessed and answer == "text" and "label" in cells.unread():
        raise BadRow(
            "either its text or its label could be the answer. Pass --answer-column text, or --answer-column label. "
            "With the second, the text is the question, unless you pass --ignore-keys text."
        )
    turns, tools = _with_earlier_turns(turns, cells), take_tools(cells)
    if not any(turn.role == "user" for turn in turns):
        raise BadRow("it has no user turn.")
    options = [key for key in choices.option_keys(cells) if key not in (answer, cells.first([settings.answer_column]))]
    if options and is_plain:
        answer = cells.first([settings.answer_column, *choices.ANSWER_KEYS, answer])
    turns, accepted = _with_answer(turns, cells, answer, for_training, agree, bool(tools))
    if turns[-1].role == "assistant" and not turns[-1].reasoning:
        turns[-1] = replace(turns[-1], parts=(*unsupported_keys.take_reasoning(cells), *turns[-1].parts))
    if options:
        turns, accepted = choices.with_options(turns, cells, options, agree), ()
    after_text = settings.prompt_first and layout not in ("messages", "conversations", "completion")

    def with_images(unplaced: list[Turn]) -> Row:
        if cells.filled(VIDEOS[:2]) and not _images(cells, settings):
            unplaced = with_video_tags(unplaced)
        return with_pages(place_images(unplaced, _images(cells, settings), after_text), cells)

    row = replace(place_videos(turns, cells, after_text, with_images), accepted=accepted)
    row = objects.with_boxes(row, cells, layout, for_training, agree)
    unsupported_keys.refuse_in_prompt(cells, row, question and (settings.question_column or question))
    if for_training:
        unsupported_keys.refuse_in_answer(cells, row, not is_plain, agree)
    return with_tools(_with_question(row, cells, is_plain, settings), tools, settings)


def divided(fields: dict[str, Any], settings: DataSettings) -> list[dict[str, Any]]:
    """Split a record into the records that it stands for: one for each caption in a list, or for each question."""
    for name, value in fields.items():
        plain = plain_name(name)
        if plain == "texts" and settings.one_row_per_question:
            pairs = unpacked(value, name)
            if isinstance(pairs, list) and pairs:
                return [fields | {name: [pair]} for pair in pairs]
        elif plain in ("caption", "captions", "ground_truth", "gt_parses"):
            cells = Cells.of_row(fields, settings)
            if _layout_of(cells, settings) != "columns" or columns.column_roles(cells, settings)[1] != plain:
                continue
            by_question: dict[str | None, list[Any]] = {}
            for parse in donut_parses(cells, plain):
                by_question.setdefault(question_of(parse), []).append(parse)
            if len(by_question) > 1:
                return [
                    fields | {name: parses if plain == "gt_parses" else {"gt_parses": parses}}
                    for parses in by_question.values()
                ]
            texts = parsed_if_like(value, r"""\[\s*["']""") if plain.startswith("caption") else None
            if isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts):
                return [fields | {name: caption} for caption in texts]
    return [fields]


def _layout_of(cells: Cells, settings: DataSettings) -> str:
    """Return the name of the layout that reads this record. Raise BadRow if none matches."""
    if settings.layout != "auto":
        return settings.layout
    if columns.question_columns(cells, settings):
        return "objects" if objects.matches(cells, settings) else "columns"
    for name, layout in LAYOUTS.items():
        if layout.matches(cells, settings):
            return name
    raise BadRow(f"its columns ({', '.join(cells.names())[:300]}) are no known layout.")


def _with_earlier_turns(turns: list[Turn], cells: Cells) -> list[Turn]:
    """Add the turns of a system column and of a history column, which any layout may have."""
    start = int(turns[0].role == "system")
    name = cells.filled(("history", "chat_history")) or ""
    history = cells.peek(name)
    if isinstance(history, list) or str(history).lstrip().startswith("["):  # prose may be a medical history
        earlier = read_turns(history, cells, name) if unpacked(cells.take(name), name) else []
        if turns[start : start + len(earlier)] != earlier:  # some tools repeat the history in the turns
            turns = [*turns[:start], *earlier, *turns[start:]]
    if turns[0].role == "system":
        return turns
    name = cells.filled(SYSTEMS) or ""
    system = cells.take(name)
    if system is not None:
        if isinstance(system, dict) and "parts" in system:
            system = system["parts"]
        parts = read_parts(system, cells, name) if are_parts(system, untyped=True) else [Text(text_of(system, name))]
        turns.insert(0, Turn.of("system", *parts))
    return turns


def _with_answer(
    turns: list[Turn], cells: Cells, column: str | None, learns_predictions: bool, agree: Agree, has_tools: bool
) -> tuple[list[Turn], tuple[str, ...]]:
    """Add the closing answer from its own column, which any layout may have.

    Return the turns, and all accepted answers if the record lists more than one.
    """
    last, taken = turns[-1], set(map(plain_name, cells.read))
    question = turns[:-1] if last.role == "assistant" else turns
    is_answered = last.role == "assistant" and bool(last.text.strip() or last.parts != (Text(last.text),))
    names = [cells.first([cells.settings.answer_column])]
    accepted: tuple[str, ...] = ()
    if not is_answered:
        turns = question
        cells.take(column)
        names += [column, "answer", "response", *([PREDICTION] if learns_predictions else [])]
    name = cells.filled(name for name in names if name and name not in taken)
    if name:
        answer = read_answer(cells, name, agree, has_tools)
        turns, accepted = _joined(question, list(answer.turns), name), answer.accepted
    keys = (*CALL_KEYS, PREDICTED_CALLS) if learns_predictions and name in (None, PREDICTION) else CALL_KEYS
    calls = [] if is_answered else take_calls(cells, keys)
    if calls:
        turns = in_order([*turns, Turn.of("assistant", *calls)])
    name = cells.filled(name for name in ANSWER_LISTS if name in cells and cells.spelled(name) not in cells.read)
    listed = listed_answers(cells.peek(name), name) if name and turns[-1].role == "assistant" else None
    if listed:
        cells.take(name)
        accepted = (*([] if turns[-1].text in listed else [turns[-1].text]), *listed)
    return turns, accepted if len(accepted) > 1 else ()


def _joined(question: list[Turn], answer: list[Turn], column: str) -> list[Turn]:
    """Join the turns of a question with those of an answer column, without repeating the question.

    The answer's turns may repeat the question, or may be the only place that has it.
    """
    if not answer or answer[0].role == "assistant":
        return question + answer
    said = "".join(turn.text for turn in answer)
    if question[-1].text.strip() not in said:
        raise BadRow(f"its {column} contains a question of its own, and the row has another. Keep one.")
    is_whole = answer[0].role == "system" or len(answer) > 2
    return answer if is_whole and question[0].text in said else [*question[:-1], *answer]


def _with_question(row: Row, cells: Cells, is_plain: bool, settings: DataSettings) -> Row:
    """Give a row that has no question the text of --prompt. Raise NoQuestion if it needs one and none is set."""
    turns = list(row.turns)
    user_turns = [number for number, turn in enumerate(turns) if turn.role == "user"]
    if any(turns[number].text.strip() for number in (user_turns[-1:] if is_plain else user_turns)):
        return row
    if settings.prompt is None:
        if not is_plain and row.references and not any(Text("") in turns[number].parts for number in user_turns):
            return row  # the image is the whole question
        raise NoQuestion(
            f"it has no question (its columns: {', '.join(cells.names())[:300]}). "
            "Pass --prompt with the instruction for such rows, or --question-column."
        )
    number = user_turns[-1] if is_plain else user_turns[0]
    turns[number] = asking_about(turns[number].media, settings.prompt, settings.prompt_first)
    return replace(row, turns=tuple(turns))


def asking_about(media: Sequence[Part], question: str, question_first: bool) -> Turn:
    """Return a user turn with these images or videos, and the question before or after them."""
    return Turn.of("user", *((question, *media) if question_first else (*media, question)))


def _images(cells: Cells, settings: DataSettings) -> list[str | bytes]:
    """Return a record's images: from --image-column, a usual column, or the one column that looks like images."""
    if settings.image_column == "":
        return []
    names = [name for name in chosen_names(settings.image_column) if name in cells]
    if not names:
        usual = [name for name in IMAGES if name in cells]
        names = [name for name in usual if name in IMAGES[:2] and cells.peek(name)][:1] or usual[:1]
        numbered = filter(None, map(_NUMBERED_IMAGE.fullmatch, cells.names()))
        numbers = {match[0]: int(match[1]) for match in numbered}
        if not any(map(cells.peek, names)) or min(numbers.values(), default=0) == 2:  # `image`, and then `image_2`
            names += sorted(numbers, key=numbers.__getitem__)
    if not names:
        taken = {IMAGE_ROOT, PREDICTION, *VIDEOS, *map(plain_name, cells.read)}
        names = [name for name in cells.names() if name not in taken and looks_like_image(cells.peek(name))]
        if len(names) > 1:
            raise BadRow(
                f"its columns {', '.join(names)} all contain images. Pass --image-column {','.join(names)}, or one."
            )
    names = names or [name for name in DOCUMENTS if looks_like_image(cells.peek(name), or_pdf=True)][:1]
    return [image for name in names for image in images_in(cells.take(name), name)]

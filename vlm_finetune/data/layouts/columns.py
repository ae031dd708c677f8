"""Reads plain question and answer columns under their usual names, including those of ms-swift and Roboflow."""

from collections.abc import Sequence

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import (
    ANSWERS,
    ASKERS,
    CAPTIONS,
    DOCUMENTS,
    IMAGES,
    QUESTIONS,
    RARE_ANSWERS,
    chosen_names,
    known_names,
)
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.messages import are_turns, read_turns
from vlm_finetune.data.layouts.parts import are_parts, read_parts
from vlm_finetune.data.layouts.values import looks_like_image, text_of
from vlm_finetune.data.row import Turn


def matches(cells: Cells, settings: DataSettings) -> bool:
    """Return whether the record has a column with a known name, or has an image."""
    return bool(cells.first(known_names(settings) - {"contents"})) or _has_image(cells)


def _has_image(cells: Cells) -> bool:
    documents = (cells.peek(name) for name in (*IMAGES, *DOCUMENTS) if name in cells)
    return any(map(looks_like_image, cells.values())) or any(looks_like_image(value, True) for value in documents)


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    """Return the turns up to the question. The answer's column is read later, as for every layout."""
    names = question_columns(cells, settings)
    if len(names) > 1:
        return [asked_in(cells, names)]
    column = column_roles(cells, settings)[0] or ""
    if are_turns(cells.peek(column)):
        return read_turns(cells.take(column), cells, column)
    if are_parts(cells.peek(column)):
        return [Turn.of("user", *read_parts(cells.take(column), cells, column))]
    return [asked_in(cells, [column])]


def asked_in(cells: Cells, names: Sequence[str | None]) -> Turn:
    """Return a user turn with one line for each of these columns that has a value."""
    pieces = [cells.take(name) for name in names]
    return Turn.of("user", "\n".join(text_of(piece, "question") for piece in pieces if piece is not None))


def question_columns(cells: Cells, settings: DataSettings) -> list[str]:
    """Return the columns that --question-column names. A comma separates names, unless a column's name has it."""
    whole = cells.first([settings.question_column])
    return [whole] if whole else [name for name in chosen_names(settings.question_column) if name in cells]


def column_roles(cells: Cells, settings: DataSettings) -> tuple[str | None, str | None]:
    """Return the names of the question's column and the answer's column. Each is None if the record lacks it."""
    chosen, asked = cells.first([settings.answer_column]), question_columns(cells, settings)
    questions = (*QUESTIONS, *ASKERS) if "assistant" in cells else QUESTIONS
    question = cells.first([*asked, *(name for name in questions if name != chosen)])
    # Beside a caption, a label is a class number more often than the text to learn.
    has_image = _has_image(cells)
    usual = (*ANSWERS[:-1], *CAPTIONS, ANSWERS[-1]) if has_image and not question else (*ANSWERS, *CAPTIONS)
    answer = chosen or cells.first(name for name in (*usual, *RARE_ANSWERS) if name not in (question, *asked))
    if question is None and "text" in cells and (answer in ANSWERS or (answer != "text" and not has_image)):
        question = "text"
    return question, answer

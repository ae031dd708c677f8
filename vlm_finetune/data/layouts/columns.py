"""Plain columns under their usual names, those of ms-swift and Roboflow among them."""

from collections import Counter
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.messages import read_turns
from vlm_finetune.data.layouts.values import Cells, looks_like_image, text_of, unpacked
from vlm_finetune.data.row import Turn
from vlm_finetune.data.sources.column_names import ANSWERS, ASKERS, CAPTIONS, QUESTIONS, known_names


def matches(cells: Cells, settings: DataSettings) -> bool:
    return bool(cells.first(known_names(settings))) or any(map(looks_like_image, cells.fields.values()))


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    question = cells.take(column_roles(cells, settings)[0])
    return exchange(cells, settings, "" if question is None else text_of(question, "question"))


def column_roles(cells: Cells, settings: DataSettings) -> tuple[str | None, str | None]:
    """The question's column and the answer's."""
    chosen = cells.first([settings.answer_column])
    questions = (*QUESTIONS, *ASKERS) if "assistant" in cells else QUESTIONS
    question = cells.first([settings.question_column, *(name for name in questions if name != chosen)])
    # Beside a caption, a label is a class number more often than the text to learn.
    has_image = any(map(looks_like_image, cells.fields.values()))
    usual = (*ANSWERS[:-1], *CAPTIONS, ANSWERS[-1]) if has_image and not question else (*ANSWERS, *CAPTIONS)
    answer = chosen or cells.first(name for name in usual if name != question)
    if question is None and "text" in cells and (answer in ANSWERS or (answer != "text" and not has_image)):
        question = "text"
    return question, answer


def exchange(cells: Cells, settings: DataSettings, question: str) -> list[Turn]:
    """Any earlier turns, the question, and the answer if there is one."""
    history = unpacked(cells.take("history"), "history") if _is_history(cells.peek("history")) else None
    turns = [*(read_turns(history, "history") if history else []), Turn.of("user", question)]
    column = column_roles(cells, settings)[1]
    answer = cells.take(column)
    if column == "answers":
        answer = _commonest(unpacked(answer, column, '["{]'))
    return turns if answer is None else [*turns, Turn.of("assistant", text_of(answer, "answer"))]


def _is_history(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))  # not a patient's


def _commonest(answers: Any) -> Any:
    """VQA sets list every annotator's answer."""
    if not isinstance(answers, list):
        return answers
    texts = (each.get("answer", each.get("text", each)) if isinstance(each, dict) else each for each in answers)
    return Counter(text_of(text, "answer") for text in texts).most_common(1)[0][0] if answers else None

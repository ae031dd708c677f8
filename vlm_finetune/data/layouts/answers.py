"""Reads an answer from its column, and removes the wrappers that datasets and tools put around answers."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vlm_finetune.data.column_names import ANSWER_LISTS
from vlm_finetune.data.layouts.calls import looks_like_calls, read_calls
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.messages import are_turns, read_turns
from vlm_finetune.data.layouts.values import parsed_if_like, text_of, unpacked
from vlm_finetune.data.row import BadRow, Turn

_DONUT = ("gt_parse", "gt_parses")


@dataclass(frozen=True)
class Answer:
    """Contains an answer column's turns, and all accepted answers if there are several."""

    turns: tuple[Turn, ...] = ()
    """One assistant turn, unless the column contains a list of turns. Such a list may start with the question."""
    accepted: tuple[str, ...] = ()


def read_answer(cells: Cells, column: str, agree: Agree, has_tools: bool = False) -> Answer:
    """Read a column as tool calls, as turns, as a Donut parse, as a list of answers, or else as text."""
    value = cells.take(column)
    if has_tools and looks_like_calls(value):
        return Answer((Turn.of("assistant", *read_calls(value, column)),))
    if are_turns(value):
        return Answer(tuple(read_turns(value, cells, column)))
    if parses := donut_parses(cells, column):
        return _from_donut(parses)
    listed = listed_answers(value, column) if column in ANSWER_LISTS else None
    if listed is not None:
        return _commonest(listed)
    if column in ("label", "labels"):
        value = parsed_if_like(value, r"""\[\s*["']""")
    if isinstance(value, list):
        item = value[0] if len(value) == 1 else None
        if isinstance(item, dict) and item.keys() == {"type", "text"} and item["type"] == "text":
            item = item["text"]
        is_wrapped = item is not None and not isinstance(item, dict | list)
        # A list of one item is only a wrapper if that is so in every row. Otherwise the model must write lists.
        value = item if agree(f"lists in {column}", {"wrapped"} if is_wrapped else set()) else cells.peek(column)
    return _commonest([text_of(value, "answer")])


def listed_answers(value: Any, column: str) -> list[str] | None:
    """Return the texts in a list of answers, such as those of a VQA set's annotators. Return None for no list."""
    items = unpacked(value, column, "[\"'{]")
    if not isinstance(items, list):
        return None
    texts = (item.get("answer", item.get("text", item)) if isinstance(item, dict) else item for item in items)
    return [text_of(text, "answer") for text in texts if text is not None]


def donut_parses(cells: Cells, column: str) -> list[Any]:
    """Return the answers in a column of Donut's format: its `gt_parse`, or each of its `gt_parses`.

    Return an empty list if the column has another format.
    """
    value = cells.peek(column)
    if column in _DONUT:
        value = {column: parsed_if_like(value, r"[\[{]")}
    elif isinstance(value, str) and "gt_parse" in value:
        value = parsed_if_like(value, r"\{")
    if not isinstance(value, dict) or not any(key in value for key in _DONUT):
        return []
    wrapper = cells.inside(value, column)
    one, several = (wrapper.take(key) for key in _DONUT)
    if several:
        return several if isinstance(several, list) else [several]
    if one is not None:
        return [one]
    raise BadRow(f"its {column} has an empty gt_parse.")


def question_of(parse: Any) -> str | None:
    """Return the question of a Donut parse that is a question with its answer. Return None for other parses."""
    is_pair = isinstance(parse, dict) and parse.keys() == {"question", "answer"}
    return text_of(parse["question"], "question") if is_pair else None


def _from_donut(parses: list[Any]) -> Answer:
    """Return the answer that Donut parses give, with their question if they have one."""
    question = question_of(parses[0])
    if question is None:
        is_text = all(isinstance(parse, dict) and parse.keys() == {"text_sequence"} for parse in parses)
        return _commonest([text_of(parse["text_sequence"] if is_text else parse, "answer") for parse in parses])
    answer = _commonest([text_of(parse["answer"], "answer") for parse in parses if question_of(parse) == question])
    return Answer((Turn.of("user", question), *answer.turns), answer.accepted)


def _commonest(texts: list[str]) -> Answer:
    """Return the most frequent text as the answer, with all the texts as accepted answers."""
    turns = tuple(Turn.of("assistant", text) for text, _ in Counter(texts).most_common(1))
    return Answer(turns, tuple(texts) if len(texts) > 1 else ())

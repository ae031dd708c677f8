"""An answer in a column of its own, without what tools wrap around one."""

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
    turns: tuple[Turn, ...] = ()
    """One, unless the column holds turns. They may start with the question."""
    accepted: tuple[str, ...] = ()


def read_answer(cells: Cells, column: str, agree: Agree, has_tools: bool = False) -> Answer:
    value = cells.take(column)
    if has_tools and looks_like_calls(value):
        return Answer((Turn.of("assistant", *read_calls(value, column)),))
    if are_turns(value):
        return Answer(tuple(read_turns(value, cells, column)))
    if parses := donut_parses(cells, column):
        return _from_donut(parses)
    if column in ANSWER_LISTS and (listed := listed_answers(value, column)) is not None:
        return _commonest(listed)
    if column in ("label", "labels"):
        value = parsed_if_like(value, r"""\[\s*["']""")
    if isinstance(value, list):
        item = value[0] if len(value) == 1 else None
        if isinstance(item, dict) and item.keys() == {"type", "text"} and item["type"] == "text":
            item = item["text"]
        is_wrapped = item is not None and not isinstance(item, dict | list)
        # Where any row's list holds something else, a list is what the model is to write.
        value = item if agree(f"lists in {column}", {"wrapped"} if is_wrapped else set()) else cells.peek(column)
    return _commonest([text_of(value, "answer")])


def listed_answers(value: Any, column: str) -> list[str] | None:
    """VQA sets list every annotator's answer."""
    if not isinstance(items := unpacked(value, column, "[\"'{]"), list):
        return None
    texts = (each.get("answer", each.get("text", each)) if isinstance(each, dict) else each for each in items)
    return [text_of(text, "answer") for text in texts if text is not None]


def donut_parses(cells: Cells, column: str) -> list[Any]:
    """Donut's `gt_parse` is the answer, and each of its `gt_parses` an accepted one."""
    value = cells.peek(column)
    if column in _DONUT:
        value = {column: parsed_if_like(value, r"[\[{]")}
    elif isinstance(value, str) and "gt_parse" in value:
        value = parsed_if_like(value, r"\{")
    if not isinstance(value, dict) or not any(key in value for key in _DONUT):
        return []
    wrapper = cells.inside(value, column)
    one, several = (wrapper.take(key) for key in _DONUT)
    if parses := several or ([] if one is None else [one]):
        return parses if isinstance(parses, list) else [parses]
    raise BadRow(f"its {column} has an empty gt_parse.")


def question_of(parse: Any) -> str | None:
    is_pair = isinstance(parse, dict) and parse.keys() == {"question", "answer"}
    return text_of(parse["question"], "question") if is_pair else None


def _from_donut(parses: list[Any]) -> Answer:
    if (question := question_of(parses[0])) is None:
        is_text = all(isinstance(parse, dict) and parse.keys() == {"text_sequence"} for parse in parses)
        return _commonest([text_of(parse["text_sequence"] if is_text else parse, "answer") for parse in parses])
    answer = _commonest([text_of(parse["answer"], "answer") for parse in parses if question_of(parse) == question])
    return Answer((Turn.of("user", question), *answer.turns), answer.accepted)


def _commonest(texts: list[str]) -> Answer:
    turns = tuple(Turn.of("assistant", text) for text, _ in Counter(texts).most_common(1))
    return Answer(turns, tuple(texts) if len(texts) > 1 else ())

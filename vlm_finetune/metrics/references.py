"""Decides which part of a row is its reference, and which part of an answer is scored."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from vlm_finetune.data.row import Generation, Row, ToolCall, split_reasoning
from vlm_finetune.metrics.tool_calls import calls_text

_TAGGED_ANSWER = re.compile(r"<answer>\s*(.*?)\s*</answer>", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    """Contains the scored part of an answer or a reference: its tool calls, or else its text without reasoning."""

    text: str = ""
    """The text, which is empty if there are calls, because text beside a call is not scored."""
    calls: tuple[ToolCall, ...] = ()

    @classmethod
    def of(cls, text: str, calls: Sequence[ToolCall] = ()) -> Self:
        """Return the scored part of an answer.

        That is its calls if there are any, or else its text without its reasoning and `<answer>` tags.
        """
        if calls:
            return cls(calls=tuple(calls))
        answer = split_reasoning(text)[1]
        tagged = _TAGGED_ANSWER.fullmatch(answer)
        return cls(tagged[1] if tagged else answer)

    @property
    def shown(self) -> str:
        """Return the text that reports show, and that users' metrics get."""
        return calls_text(self.calls) if self.calls else self.text


def reply_of(answer: Generation) -> Reply:
    """Return what is scored of an answer that has passed `with_calls`. It is empty if the reasoning was cut off."""
    return Reply() if answer.cut_in_reasoning else Reply.of(answer.text, answer.calls or ())


def scorable(rows: Iterable[Row]) -> dict[int, Row]:
    """Return the rows that can be scored, by position, each cut off after the turn that is its reference.

    The reference is the last trained turn with a tool call, or else the last trained answer. A turn that is not
    trained may be wrong, so it is never a reference.
    """
    found = {}
    for position, row in enumerate(rows):
        ends = [end for end, turn in enumerate(row.turns, 1) if turn.role == "assistant" and turn.trained]
        if ends:
            ends = [end for end in ends if row.turns[end - 1].calls] or ends
            is_whole = ends[-1] == len(row.turns)
            found[position] = row if is_whole else replace(row, turns=row.turns[: ends[-1]], accepted=(), rejected=None)
    return found


def references_of(row: Row) -> list[Reply]:
    """Return the distinct right answers to a row from `scorable`, the trained one first. A prompt alone has none."""
    if row.answer is None:
        return []
    return list(dict.fromkeys([Reply.of(row.answer, row.turns[-1].calls), *map(Reply.of, row.accepted)]))


def right_answers(row: Row) -> list[str]:
    """Return `references_of` as the text that reports show."""
    return [reference.shown for reference in references_of(row)]

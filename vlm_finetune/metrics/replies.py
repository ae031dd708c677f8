"""The part of an answer or of a reference that is scored: its tool calls, or else its text without reasoning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from vlm_finetune.data.row import Generation, ToolCall, split_reasoning
from vlm_finetune.metrics.tool_calls import calls_text

_TAGGED_ANSWER = re.compile(r"<answer>\s*(.*?)\s*</answer>", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    text: str = ""
    """Empty where there are calls. Text beside a call is not scored."""
    calls: tuple[ToolCall, ...] = ()

    @classmethod
    def of(cls, text: str, calls: Sequence[ToolCall] = ()) -> Self:
        """Keep the calls if there are any. Otherwise keep the text, without its reasoning and `<answer>` tags."""
        if calls:
            return cls(calls=tuple(calls))
        answer = split_reasoning(text)[1]
        tagged = _TAGGED_ANSWER.fullmatch(answer)
        return cls(tagged[1] if tagged else answer)

    @property
    def shown(self) -> str:
        """The text that reports show, and that users' metrics get."""
        return calls_text(self.calls) if self.calls else self.text


def reply_of(answer: Generation) -> Reply:
    """Return what is scored of an answer that has passed `with_calls`. It is empty if the reasoning was cut off."""
    return Reply() if answer.cut_in_reasoning else Reply.of(answer.text, answer.calls or ())

"""Renders chats that have tools with the model's own template. Calls are trained, and their results are context."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from vlm_finetune.data.encoding.chat_format import ChatFormat, Rendered, Span
from vlm_finetune.data.row import BadRow, Part, Reasoning, Text, ToolCall, Tools, Turn, split_reasoning, uses_tools
from vlm_finetune.models.spec import ModelSpec

_MARKS = re.compile("\ue001(\\d+)\ue001")
_INLINE = "<think>"
_NAME, _VALUE, _RESULT, _ANSWER, _THOUGHT = (f"probe_{word}" for word in ("name", "value", "result", "text", "thought"))
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool", "parameters": _SCHEMA}}
_ASKED = Turn.of("user", "question", Tools(json.dumps([_TOOL])))
_CALL = ToolCall(_NAME, json.dumps({"a": _VALUE}))
_REASONED_CALL = Turn.of("assistant", Reasoning(_THOUGHT), _CALL)
_FIX = "Choose a --model that calls tools, or give a --chat-template that shows them"
_WITHOUT = "Where nothing is called, --ignore-keys tools goes on without them"


@dataclass(frozen=True)
class _TemplateMarkers:
    """Contains the text that a chat template writes around calls and answers."""

    before_call: str
    """The text from where the model begins to write up to the name in its first call."""
    before_text: str
    """The same for an answer without calls. Some templates name a channel or a recipient there."""
    before_reasoning: str
    """The same for reasoning. Usually the prompt opens that, unless the template has reasoning only before calls."""
    closer: str
    """The token with which the model hands over to its tools."""


class _PartPosition(NamedTuple):
    """Says at which character of the rendered text a part of a turn begins."""

    at: int
    turn: int
    part: Part


class ToolChatFormat(ChatFormat):
    """Extends `ChatFormat` to handle tools, calls and their results.

    It renders such a chat a second time, with a numbered mark at each text, call and result. The marks show where each
    part is, and whether the template has left one out.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._control_tokens = sorted(filter(str.strip, spec.tokenizer.get_added_vocab()), key=len, reverse=True)
        super().__init__(spec)

    def render(self, turns: Sequence[Turn]) -> Rendered:
        if not uses_tools(turns):
            return super().render(turns)
        turns = list(map(self._tidy, turns))
        text, positions = self._located(turns)
        closers = re.compile("|".join(map(re.escape, self.stop_tokens(False))))
        if turns[-1].calls and not closers.search(text, positions[-1].at):
            text += self._known_markers().closer  # the template writes it only before a result
        return Rendered(text, tuple(self._spans(text, positions, turns, closers)))

    def render_prompt(self, turns: Sequence[Turn], reasons: bool = False) -> str:
        """Return the text before the next answer. It ends before the model chooses between a call and a text."""
        if not uses_tools(turns):
            return super().render_prompt(turns, reasons)
        answer = _REASONED_CALL if reasons and self._after_reasoning else Turn.of("assistant", _CALL)
        text, positions = self._located([*(replace(self._tidy(turn), trained=False) for turn in turns), answer])
        first = next(position for position in positions if position.turn == len(turns))
        return text[: self._start(text, first)]

    def stop_tokens(self, reasons: bool) -> Sequence[str]:
        """Return the tokens that stop an answer, including the one that ends a call."""
        closers = [self._markers.closer] if self._markers else []
        return list(dict.fromkeys([*super().stop_tokens(reasons), *closers]))

    def written(self, answer: Turn) -> str:
        """Return the text that the model writes for an answer with calls, without the closing token."""
        rendered = self.render([_ASKED, replace(answer, trained=True)])
        text = rendered.text[slice(*rendered.answers[0])]
        return next(text.removesuffix(token) for token in self.stop_tokens(False) if text.endswith(token))

    @property
    def announces_text(self) -> bool:
        """Return whether the prompt of an answer without tools would rule a call out."""
        return bool(self._markers and self._markers.before_text.strip())

    def without_opening(self, text: str) -> str:
        """Remove the channel or the recipient from the start of an answer that was generated in a chat with tools."""
        return text.removeprefix(self._known_markers().before_text.strip()).strip()

    def _tidy(self, turn: Turn) -> Turn:
        """Order an answer's parts as they are written: reasoning, text, calls. Inline reasoning becomes a part."""
        if turn.role != "assistant":
            return turn
        reasoning, text = turn.reasoning, turn.text
        if not reasoning and self._after_reasoning and "</think>" in text:
            thought, text = split_reasoning(text)
            reasoning = Reasoning(thought, _INLINE) if thought else None
        parts: tuple[Part, ...] = (Text(text.strip() if turn.calls else text), *turn.calls)
        return replace(turn, parts=(reasoning, *parts) if reasoning else parts)

    def _located(self, turns: Sequence[Turn]) -> tuple[str, list[_PartPosition]]:
        """Render a chat, and find where each of its parts begins. Raise `BadRow` if the template drops one."""
        self._known_markers()
        parts: list[tuple[int, Part]] = []

        def marked(number: int, part: Part) -> Part:
            if not (isinstance(part, ToolCall | Tools) or (isinstance(part, Text | Reasoning) and part.text.strip())):
                return part
            words = part.name + part.arguments if isinstance(part, ToolCall) else part.text
            self._refuse_closers(words, is_answer=turns[number].role == "assistant" and turns[number].trained)
            parts.append((number, part))
            return _with_mark(part, f"\ue001{len(parts) - 1}\ue001")

        text = self._apply(turns)
        shown = self._apply(
            [replace(turn, parts=tuple(marked(n, part) for part in turn.parts)) for n, turn in enumerate(turns)]
        )
        found, removed = dict[int, int](), 0
        for mark in _MARKS.finditer(shown):
            found.setdefault(int(mark[1]), mark.start() - removed)  # a result may repeat the name of its call
            removed += len(mark[0])
        for number, (turn, part) in enumerate(parts):
            if number not in found:
                self._refuse_dropped(turns[turn], part)
        if _MARKS.sub("", shown) != text:
            raise self._refusal("renders it so that its answers cannot be found")
        return text, [_PartPosition(at, *parts[number]) for number, at in found.items()]

    def _refuse_closers(self, text: str, is_answer: bool) -> None:
        closer = self._known_markers().closer
        if closer in text and closer not in self.end_tokens:
            raise BadRow(f"the text contains {closer}, which ends a call for this model. Remove it.")
        self.refuse_control_tokens(text, is_answer)

    def _refuse_dropped(self, turn: Turn, part: Part) -> None:
        """Raise `BadRow` for a part that the template has left out, unless it is reasoning that may be dropped."""
        if isinstance(part, Reasoning):
            if turn.trained and part.key != _INLINE:  # the scan looks after inline reasoning, with tools or without
                raise BadRow(self._no_place_for(part))
        elif isinstance(part, Tools):
            raise self._refusal(f"leaves out its tools. {_FIX}. {_WITHOUT}")
        elif isinstance(part, ToolCall):
            raise self._refusal(f"leaves out its call of {part.name!r}. Give each call a turn of its own")
        elif turn.calls:
            raise self._refusal("leaves out the text beside a call. Remove that text, or choose another --model")
        else:
            raise self._refusal(f"leaves out a {turn.role} turn of a chat with tools. {_FIX}")

    def _spans(
        self, text: str, positions: list[_PartPosition], turns: list[Turn], closers: re.Pattern[str]
    ) -> Iterator[Span]:
        """Yield the spans of the trained answers. One has two if the template puts its text after its results."""

        def is_trained(position: _PartPosition) -> bool:
            return turns[position.turn].role == "assistant" and turns[position.turn].trained

        for _, group in groupby(positions, lambda position: position.turn):
            run = list(group)
            if is_trained(run[0]):
                end = closers.search(text, run[-1].at)
                context = (
                    position.at for position in positions if position.at > run[-1].at and not is_trained(position)
                )
                if end is None or end.end() > next(context, len(text)):
                    raise self._refusal("does not close one of its answers")
                yield self._start(text, run[0]), end.end()

    def _start(self, text: str, first: _PartPosition) -> int:
        """Return the position in `text` where the model begins to write an answer that starts with this part."""
        markers = self._known_markers()
        opening = {ToolCall: markers.before_call, Text: markers.before_text}.get(
            type(first.part), markers.before_reasoning
        )
        if text.endswith(opening, 0, first.at):
            return first.at - len(opening)
        if isinstance(first.part, ToolCall):
            raise self._refusal("renders it so that the start of a call cannot be found")
        return first.at

    def _refusal(self, cause: str) -> BadRow:
        return BadRow(f"the chat template of {self._name} {cause}.")

    def _known_markers(self) -> _TemplateMarkers:
        if self._markers is None:
            raise self._refusal(f"has no place for tools, calls and their results. {_FIX}. {_WITHOUT}")
        return self._markers

    @cached_property
    def _markers(self) -> _TemplateMarkers | None:
        """Return the template's markers, found by rendering made-up chats. It is None if the template has no tools."""
        plain, called = self._probe(Turn.of("assistant", _ANSWER)), self._probe(Turn.of("assistant", _CALL))
        exchange = self._probe(Turn.of("assistant", _CALL), Turn.of("tool", _RESULT), Turn.of("assistant", _ANSWER))
        handover, result, _ = exchange.partition(_VALUE)[2].partition(_RESULT)
        if not result or _ANSWER not in plain or "'type': 'text'" in plain:  # it would print a list of parts as Python
            return None
        plain = plain.partition(_ANSWER)[0]
        fork = len(commonprefix([plain.removesuffix(self.lead), called]))  # noqa: RUF071  These are not paths.
        between_calls = "".join(self._probe(Turn.of("assistant", _CALL, _CALL)).split(_VALUE)[1:-1])
        controls = re.findall("|".join(map(re.escape, self._control_tokens)), handover)
        closers = [token for token in controls if token in self.end_tokens]
        closers += [token for token in controls if token not in between_calls]
        thinking = self.lead if self._after_reasoning else self._probe(_REASONED_CALL)[fork:].partition(_THOUGHT)[0]
        return (
            _TemplateMarkers(called[fork:].partition(_NAME)[0], plain[fork:], thinking, closers[0]) if closers else None
        )

    def _probe(self, *turns: Turn) -> str:
        """Render these turns after a made-up question with a tool. Return an empty text if the template refuses."""
        try:
            return self._apply([_ASKED, *turns]) if self._processor.chat_template else ""
        except BadRow:
            return ""

    def _apply(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        if not uses_tools(turns):
            return super()._apply(turns, add_generation_prompt)
        tools = next((part.listed for turn in turns for part in turn.parts if isinstance(part, Tools)), None)
        try:
            return self._render(self.messages(turns), add_generation_prompt, tools=tools)
        except (TypeError, ValueError, AttributeError, KeyError) as error:  # a template is a program
            raise self._refusal(f"fails on its tools or calls: {error}") from error

    def messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Return a chat in the form that the template takes, with its calls and their results but not its tools."""
        numbers, waiting = count(1), list[dict[str, Any]]()
        without_tools = [
            replace(turn, parts=tuple(p for p in turn.parts if not isinstance(p, Tools))) for turn in turns
        ]
        messages = super().messages(without_tools)
        for turn, message in zip(turns, messages, strict=True):
            if turn.role == "tool":
                if not turn.media:  # given parts, some templates would print them as JSON
                    message["content"] = turn.text
                if waiting:
                    call = waiting.pop(0) if len(waiting) > 1 else waiting[0]
                    message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
                continue
            waiting = [_with_id(call, next(numbers)) for call in turn.calls]
            if waiting:
                parts = [{"type": "text", "text": turn.text}] if turn.text else []
                message |= {"content": parts if self._takes_parts else turn.text, "tool_calls": waiting.copy()}
        return messages


def _with_id(call: ToolCall, number: int) -> dict[str, Any]:
    """Return a call in OpenAI's format, with an id of nine letters and digits, as Mistral's templates demand.

    The data's own ids are not used, because a model has nothing to learn from them.
    """
    return {"id": f"call{number:05}", "type": "function", "function": call.as_json()}


def _with_mark(part: Text | Reasoning | ToolCall | Tools, mark: str) -> Part:
    """Return the part with `mark` at the start of its text, or of its first name."""
    if isinstance(part, ToolCall):
        return replace(part, name=mark + part.name)
    if isinstance(part, Tools):
        tools = part.listed
        tools[0]["function"]["name"] = mark + tools[0]["function"]["name"]
        return Tools(json.dumps(tools))
    words = part.text.lstrip()  # after the white space, which a template may trim
    return replace(part, text=part.text[: -len(words)] + mark + words)

"""Renders turns with the model's chat template, and finds the answers in the result."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import islice, pairwise, zip_longest
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from vlm_finetune.data.row import BadRow, ImageReference, Reasoning, Text, Turn, VideoFile, split_reasoning
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError, first_line

Span = tuple[int, int]

# These stand in for an answer and its reasoning while we look at what the template puts around them.
_MARK = "\ue000answer\ue000"
_QUESTION = Turn.of("user", "question")
_MARKED = Turn.of("assistant", _MARK)
_THOUGHT = "\ue000reasoning\ue000"
_REASONED = Turn.of("assistant", Reasoning(_THOUGHT), _MARK)
_ASKS_FOR_TODAY = re.compile(r"""\bstrftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


@dataclass(frozen=True)
class Rendered:
    """Represents a chat after the template has been applied."""

    text: str
    answers: tuple[Span, ...]
    """The start and the end in `text` of each trained answer, with its end-of-turn token."""


def _medium(part: object) -> dict[str, str]:
    return {"type": "video" if isinstance(part, VideoFile) else "image"}


class ChatFormat:
    """Applies a model's chat template, and finds where the answers are in the text.

    The template needs no `{% generation %}` markers. Each chat is rendered twice, once with a mark in place of each
    answer, and the two texts are compared.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._processor, self._name = spec, dated_processor(spec), spec.name
        self._takes_parts = spec.reads_images
        self._eos: str = spec.tokenizer.eos_token or ""
        self.lead = ""
        """The white space between the generation prompt and an answer. The model writes it, so it is trained."""
        self._appended = ""
        """The end token that we add to an answer, if the template writes none."""
        self._document_start = ""
        self._user_turn_ends_answer = False
        """True for a template such as GLM's, where the token that opens a user's turn also ends the answer before."""
        self.end_tokens: tuple[str, ...] = (self._eos,)
        if self._processor.chat_template:
            self._study_template(list(spec.tokenizer.get_added_vocab()))
            bos = spec.tokenizer.bos_token
            if spec.reads_images and bos and self._apply([_QUESTION]).startswith(bos):
                self._document_start = bos  # the processor adds a BOS to all rows of a batch, or to none

    def _study_template(self, control_tokens: list[str]) -> None:
        """Find out which tokens end an answer, and which white space comes before one."""
        before, *after_answers = self._apply([_QUESTION, _MARKED, _QUESTION, _MARKED]).split(_MARK)
        longest_first = sorted((token for token in control_tokens if token.strip()), key=len, reverse=True)
        closers = [next((t for t in longest_first if text.lstrip().startswith(t)), None) for text in after_answers]
        opener = closers[0] if closers else None  # the control token between the first answer and the next turn
        if closers and all(closers):
            self.end_tokens = tuple(dict.fromkeys(filter(None, closers)))
        elif opener and opener in self._declared_ends and not self._spec.appends_eos:
            # The template writes this token only if a user's turn follows, so we add it after the other answers.
            self.end_tokens, self._user_turn_ends_answer = (opener,), True
            self._appended = after_answers[0].partition(opener)[0] + opener
        elif self._eos:
            self._appended = self._eos  # the template closes no answer, so the model would never learn to stop
        else:
            raise UserError(f"The model {self._name} has no token that ends an answer. Give its tokenizer an EOS.")
        prompt = self.render_served([_QUESTION])
        if before.startswith(prompt) and before[len(prompt) :].isspace():
            self.lead = before[len(prompt) :]
        elif before.endswith(" "):  # the tokenizer joins it to a word, so no prompt can end with it
            self.lead = " "

    def render(self, turns: Sequence[Turn]) -> Rendered:
        """Return the text of a chat with the spans of its trained answers. Raise `BadRow` if one gets lost."""
        if turns[0].role == "document":
            text = self.render_prompt(turns) + self._eos
            return Rendered(text, ((0, len(text)),))
        answers = [turn for turn in turns if turn.role == "assistant"]
        for turn in turns:
            self.check_turn(turn)
        text = self._apply(turns)
        blanked = [(_REASONED if turn.reasoning else _MARKED) if turn.role == "assistant" else turn for turn in turns]
        frames = self._apply(blanked).split(_MARK)
        if len(frames) != len(answers) + 1:
            raise BadRow("the model's chat template leaves out or repeats one of its answers.")
        for turn, frame in zip(answers, frames, strict=False):
            if turn.reasoning and turn.trained and _THOUGHT not in frame:
                raise BadRow(self._no_place_for(turn.reasoning))
        spans = self._locate(text, frames)
        return Rendered(text, tuple(span for span, turn in zip(spans, answers, strict=True) if turn.trained))

    def refuse_lost_reasoning(self, turns: Sequence[Turn], text: str) -> None:
        """Raise `BadRow` if the template has cut an answer's inline `<think>` block out of the rendered `text`."""
        for turn in turns:
            thought = split_reasoning(turn.text)[0] if turn.role == "assistant" and turn.trained else ""
            if thought.partition("</think>")[0].strip() not in text:
                raise BadRow(
                    f"the chat template of {self._name} leaves out the <think> block of an answer. End a row at each "
                    "answer that has one, give a --chat-template that keeps it, or pass --ignore-keys think."
                )

    def _no_place_for(self, reasoning: Reasoning) -> str:
        """Return the message for reasoning that the template does not render."""
        cause, fix = "has no place for", "Choose a --model that thinks, write it into the answer"
        if _THOUGHT in self._apply([_QUESTION, _REASONED]):
            cause, fix = "leaves out an earlier answer's", "End a row at each answer that has some"
        return f"the model's chat template {cause} {reasoning.key}. {fix}, or pass --ignore-keys {reasoning.key}."

    def render_prompt(self, turns: Sequence[Turn], reasons: bool = False) -> str:
        """Return the text before the next answer exactly as training renders it, or before its reasoning."""
        if turns[0].role == "document":
            return self._document_start + turns[0].text.removeprefix(self._document_start)
        answer, mark = self.placeholder_answer(reasons)
        return self._apply([*turns, answer]).rpartition(mark)[0].removesuffix(self.lead)

    def render_served(self, turns: Sequence[Turn]) -> str:
        """Return the template's own generation prompt, as a server would use it. It may differ from training's."""
        return self._apply(turns, add_generation_prompt=True)

    def placeholder_answer(self, reasons: bool) -> tuple[Turn, str]:
        """Return a stand-in answer to render after a prompt, and the mark in it where the model's text begins."""
        return (_REASONED, _THOUGHT) if reasons and self._after_reasoning else (_MARKED, _MARK)

    def without_reasoning(self, text: str) -> str:
        """Return the answer alone, from a text that the model wrote after a prompt that opened its reasoning."""
        return text.rpartition(self._after_reasoning)[2].strip() if self._after_reasoning else text

    def stop_tokens(self, reasons: bool) -> Sequence[str]:
        """Return the end tokens that stop an answer. One that also closes reasoning does not, if the model reasons."""
        return [token for token in self.end_tokens if not (reasons and token in self._after_reasoning)]

    def end_ids(self, reasons: bool) -> list[int]:
        """Return the tokens that stop generation: those that training puts after an answer, and the model's own."""
        tokenizer = self._spec.tokenizer
        trained = tokenizer.convert_tokens_to_ids([token for token in (*self.stop_tokens(reasons), self._eos) if token])
        declared = [
            number
            for token, number in self._declared_ends.items()
            if not (reasons and token in self._after_reasoning)  # the answer has yet to follow such a token
        ]
        return list(dict.fromkeys([*trained, *declared]))

    def hidden_ids(self, reasons: bool) -> set[int]:
        """Return the tokens that are left out of a generated answer's text.

        They are the end tokens, padding, and what a seq2seq tokenizer puts around a target.
        """
        tokenizer = self._spec.tokenizer
        around = tokenizer(text_target="")["input_ids"] if self._spec.is_seq2seq else []
        return {*self.end_ids(reasons), tokenizer.pad_token_id, *around}

    @cached_property
    def _declared_ends(self) -> dict[str, int]:
        """Return the end tokens of the model's generation config, with their ids.

        Some configs name ids that do not exist.
        """
        tokenizer = self._spec.tokenizer
        size = min(len(tokenizer), self._spec.vocabulary_size)
        known = [number for number in self._spec.declared_end_ids if 0 <= number < size]
        return dict(zip(tokenizer.convert_ids_to_tokens(known), known, strict=True))

    @cached_property
    def _hidden_tokens(self) -> list[str]:
        hidden = self.hidden_ids(reasons=False)
        return [token for token, number in self._spec.tokenizer.get_added_vocab().items() if number in hidden]

    @cached_property
    def _after_reasoning(self) -> str:
        """Return the text between reasoning and its answer. It is empty if the template has no place for reasoning."""
        text = self._apply([_QUESTION, _REASONED]) if self._processor.chat_template else ""
        return text.partition(_THOUGHT)[2].partition(_MARK)[0].strip()

    def check_turn(self, turn: Turn) -> None:
        """Raise `BadRow` if a turn's text or reasoning contains a token that it must not."""
        words = turn.text + (turn.reasoning.text if turn.reasoning else "")
        self.refuse_control_tokens(words, is_answer=turn.role == "assistant" and turn.trained)

    def refuse_control_tokens(self, text: str, is_answer: bool) -> None:
        """Raise `BadRow` for text that would end its turn early, or an answer that generation could not repeat."""
        for token in self.end_tokens:
            if token in text:
                raise BadRow(f"the text contains {token}, which ends a turn for this model. Remove it.")
        if not is_answer or self._spec.appends_eos:  # runs of release 0.1 trained such answers, and must still resume
            return
        for token in self._hidden_tokens:
            if token in text:
                raise BadRow(
                    f"its answer contains {token}, which this model keeps for ending or padding a text, so it could "
                    "never appear in a prediction. Remove it, or spell it in another way."
                )

    def without_and_with_image(self) -> tuple[str, str]:
        """Render a user turn without an image and with one. Control tokens in only the second are image markers."""
        return self._apply([_QUESTION]), self._apply([Turn.of("user", ImageReference(), *_QUESTION.parts)])

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.end_tokens)))

    def _locate(self, text: str, frames: list[str]) -> list[Span]:
        """Return the span of each answer in `text`. `frames` are the template's texts around the answers."""
        end_token = self._end_token
        spans, cursor = [], 0
        for whole_frame, next_frame in pairwise(frames):
            # Reasoning is trained with its answer, and so is the text between them, which may have an end token.
            frame, _, between = whole_frame.partition(_THOUGHT)
            start, last_in_frame = cursor + len(frame), 0
            if not text.startswith(frame, cursor):  # a template may move part of an answer, such as reasoning, into it
                start = cursor + len(commonprefix([text[cursor:start], frame]))  # noqa: RUF071  These are not paths.
                last_in_frame = max((match.end() for match in end_token.finditer(frame)), default=0)
            end = next(islice(end_token.finditer(text, start), len(end_token.findall(between)), None), None)
            framed_end = end_token.search(next_frame)
            if end is None or framed_end is None or start - cursor < last_in_frame:
                raise BadRow("the model's chat template renders it so that its answer cannot be found.")
            if text.endswith(self.lead, 0, start):
                start -= len(self.lead)
            spans.append((start, end.end()))
            cursor = end.end() - framed_end.end()
        return spans

    def _apply(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        return self._render(self.messages(turns), add_generation_prompt)

    def _render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, **options: Any) -> str:
        if not self._processor.chat_template:
            raise UserError(f"The model {self._name} has no chat template. Choose its instruction-tuned version.")
        try:
            return self._processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except TemplateSyntaxError as error:
            place = f"Line {error.lineno} of the chat template of {self._name}"
            raise UserError(f"{place} is not valid Jinja: {first_line(error)}") from error
        except TemplateError as error:
            raise BadRow(f"the model's chat template refuses it: {first_line(error)}") from error

    def messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Return a chat in the form that the template takes."""
        next_roles = [turn.role for turn in turns[1:]]
        return [self.message(turn, next_role) for turn, next_role in zip_longest(turns, next_roles)]

    def _answer_ending(self, next_role: str | None) -> str:
        """Return what we add to an answer because the template would not end it."""
        return "" if self._user_turn_ends_answer and next_role == "user" else self._appended

    def message(self, turn: Turn, next_role: str | None = None) -> dict[str, Any]:
        """Return one turn in the form that the template takes."""
        message: dict[str, Any] = {"role": turn.role}
        if turn.reasoning:  # templates read one name or the other
            message |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning.text)
        if turn.role == "assistant":
            turn = Turn.of(turn.role, turn.text + self._answer_ending(next_role))
        if not self._takes_parts:
            return message | {"content": turn.text}
        content = [{"type": "text", "text": p.text} if isinstance(p, Text) else _medium(p) for p in turn.parts]
        return message | {"content": content}


def dated_processor(spec: ModelSpec) -> Any:
    """Return the model's processor, or a copy whose chat template has `spec.template_date` written into it.

    So a prompt has the same tokens on every day. The date goes into the template's text,
    and not into an argument, so that an export keeps it in any program.
    """
    templates = spec.processor.chat_template
    if not (spec.template_date and templates):
        return spec.processor
    day = date.fromisoformat(spec.template_date)
    if isinstance(templates, dict):
        dated: str | dict[str, str] = {name: _with_date(template, day) for name, template in templates.items()}
    else:
        dated = _with_date(templates, day)
    if dated == templates:
        return spec.processor
    processor = copy.copy(spec.processor)
    processor.chat_template = dated
    return processor


def _with_date(template: str, day: date) -> str:
    return _ASKS_FOR_TODAY.sub(lambda call: json.dumps(day.strftime(call["format"]), ensure_ascii=False), template)

"""Renders turns with the model's chat template, and finds the answers in the result."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise, zip_longest
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from vlm_finetune.data.encoding.template_date import dated_processor
from vlm_finetune.data.row import BadRow, ImageReference, Reasoning, Text, Turn, VideoFile, split_reasoning
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError, first_line

Span = tuple[int, int]

# Stands for an answer while we look at what the template puts around one.
_MARK = "\ue000answer\ue000"
_QUESTION = Turn.of("user", "question")
_MARKED = Turn.of("assistant", _MARK)
_THOUGHT = "\ue000reasoning\ue000"
_REASONED = Turn.of("assistant", Reasoning(_THOUGHT), _MARK)


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: tuple[Span, ...]
    """The characters of each trained answer, with its end-of-turn token."""


def _medium(part: object) -> dict[str, str]:
    return {"type": "video" if isinstance(part, VideoFile) else "image"}


class ChatFormat:
    """Needs no generation markers: it renders a chat twice, once with its answers blanked, and compares."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._processor, self._name = spec, dated_processor(spec), spec.name
        self._takes_parts = spec.reads_images
        self._eos: str = spec.tokenizer.eos_token or ""
        self._appended = self.lead = self._document_start = ""
        self._user_turn_ends_answer = False
        """True for a template such as GLM's, where the token that opens a user's turn also ends the answer before."""
        self.end_tokens: tuple[str, ...] = (self._eos,)
        if self._processor.chat_template:
            self._study_template(list(spec.tokenizer.get_added_vocab()))
            bos = spec.tokenizer.bos_token
            if spec.reads_images and bos and self._apply([_QUESTION]).startswith(bos):
                self._document_start = bos  # the processor adds a BOS to all rows of a batch, or to none

    def _study_template(self, control_tokens: list[str]) -> None:
        before, *after_answers = self._apply([_QUESTION, _MARKED, _QUESTION, _MARKED]).split(_MARK)
        longest_first = sorted((token for token in control_tokens if token.strip()), key=len, reverse=True)
        closers = [next((t for t in longest_first if text.lstrip().startswith(t)), None) for text in after_answers]
        if closers and all(closers):
            self.end_tokens = tuple(dict.fromkeys(filter(None, closers)))
        elif closers and (opener := closers[0]) and opener in self._declared_ends and not self._spec.appends_eos:
            # The template writes this token only if a user's turn follows, so we add it after the other answers.
            self.end_tokens, self._user_turn_ends_answer = (opener,), True
            self._appended = after_answers[0].partition(opener)[0] + opener
        elif self._eos:
            self._appended = self._eos  # the template closes no answer, so the model would never learn to stop
        else:
            raise UserError(f"The model {self._name} has no token that ends an answer. Give its tokenizer an EOS.")
        # White space between the generation prompt and the answer is the model's to write, so it is trained.
        prompt = self.render_served([_QUESTION])
        if before.startswith(prompt) and before[len(prompt) :].isspace():
            self.lead = before[len(prompt) :]
        elif before.endswith(" "):  # the tokenizer joins it to a word, so no prompt can end with it
            self.lead = " "

    def render(self, turns: Sequence[Turn]) -> Rendered:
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

    def render_plain(
        self, turns: Sequence[tuple[str, list[Any], bool]], apply: Callable[[list[dict[str, Any]]], str]
    ) -> tuple[str, list[Span]]:
        """As `render`, for roles with their texts and images, and whether they are trained."""
        messages, blanked, taught = [], [], []
        for (role, parts, trained), next_role in zip_longest(turns, [turn[0] for turn in turns[1:]]):
            text = "".join([part for part in parts if type(part) is str])
            self.refuse_control_tokens(text, is_answer=role == "assistant" and trained)
            if role == "assistant":
                messages.append(self._plain_message(role, [text + self._answer_ending(next_role)]))
                blanked.append(self._plain_message(role, [_MARK + self._answer_ending(next_role)]))
                taught.append(trained)
            else:
                messages.append(message := self._plain_message(role, parts if self._takes_parts else [text]))
                blanked.append(message)
        text = apply(messages)
        spans = self._locate(text, apply(blanked).split(_MARK))
        return text, [span for span, trained in zip(spans, taught, strict=True) if trained]

    def _plain_message(self, role: str, parts: list[Any]) -> dict[str, Any]:
        if not self._takes_parts:
            return {"role": role, "content": parts[0]}
        content = [{"type": "text", "text": part} if type(part) is str else {"type": "image"} for part in parts]
        return {"role": role, "content": content}

    def refuse_lost_reasoning(self, turns: Sequence[Turn], text: str) -> None:
        """Some templates cut inline reasoning out of an answer. `text` is what they rendered."""
        for turn in turns:
            thought = split_reasoning(turn.text)[0] if turn.role == "assistant" and turn.trained else ""
            if thought.partition("</think>")[0].strip() not in text:
                raise BadRow(
                    f"the chat template of {self._name} leaves out the <think> block of an answer. End a row at each "
                    "answer that has one, give a --chat-template that keeps it, or pass --ignore-keys think."
                )

    def _no_place_for(self, reasoning: Reasoning) -> str:
        cause, mend = "has no place for", "Choose a --model that thinks, write it into the answer"
        if _THOUGHT in self._apply([_QUESTION, _REASONED]):
            cause, mend = "leaves out an earlier answer's", "End a row at each answer that has some"
        return f"the model's chat template {cause} {reasoning.key}. {mend}, or pass --ignore-keys {reasoning.key}."

    def render_prompt(self, turns: Sequence[Turn], reasons: bool = False) -> str:
        """The text before the answer that follows `turns`, or before its reasoning, exactly as training renders it."""
        if turns[0].role == "document":
            return self._document_start + turns[0].text.removeprefix(self._document_start)
        answer, mark = self.placeholder_answer(reasons)
        return self._apply([*turns, answer]).rpartition(mark)[0].removesuffix(self.lead)

    def render_served(self, turns: Sequence[Turn]) -> str:
        """The template's own prompt, which may differ from training's."""
        return self._apply(turns, add_generation_prompt=True)

    def placeholder_answer(self, reasons: bool) -> tuple[Turn, str]:
        """An answer to render after a prompt, and the mark in it at which the model's part begins."""
        return (_REASONED, _THOUGHT) if reasons and self._after_reasoning else (_MARKED, _MARK)

    def without_reasoning(self, text: str) -> str:
        """Of what the model wrote after a prompt that opens its reasoning."""
        return text.rpartition(self._after_reasoning)[2].strip() if self._after_reasoning else text

    def stop_tokens(self, reasons: bool) -> Sequence[str]:
        """An end token may close the reasoning too, and the answer has to follow."""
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
        """The end tokens of the model's generation config, with their ids. Some configs name ids that do not exist."""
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
        """What parts reasoning from its answer. Empty where the template has no place for reasoning."""
        text = self._apply([_QUESTION, _REASONED]) if self._processor.chat_template else ""
        return text.partition(_THOUGHT)[2].partition(_MARK)[0].strip()

    def check_turn(self, turn: Turn) -> None:
        """Raise `BadRow` if a turn's text or reasoning holds a token that it must not."""
        words = turn.text + (turn.reasoning.text if turn.reasoning else "")
        self.refuse_control_tokens(words, is_answer=turn.role == "assistant" and turn.trained)

    def refuse_control_tokens(self, text: str, is_answer: bool) -> None:
        """Refuse text that would end its turn early, and an answer that generation could not give back whole."""
        for token in self.end_tokens:
            if token in text:
                raise BadRow(f"the text holds {token}, which ends a turn for this model. Remove it.")
        for token in self._hidden_tokens if is_answer else ():
            if token in text:
                raise BadRow(
                    f"its answer holds {token}, which this model keeps for ending or padding a text, so it could never "
                    "appear in a prediction. Remove it, or spell it in another way."
                )

    def without_and_with_image(self) -> tuple[str, str]:
        """A turn without an image and with one. The control tokens that only the second has are image markers."""
        return self._apply([_QUESTION]), self._apply([Turn.of("user", ImageReference(), *_QUESTION.parts)])

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.end_tokens)))

    def _locate(self, text: str, frames: list[str]) -> list[Span]:
        end_token = self._end_token
        spans, cursor = [], 0
        for whole_frame, next_frame in pairwise(frames):
            # Reasoning is trained with its answer, and so is what parts them, which may hold an end token.
            frame, _, between = whole_frame.partition(_THOUGHT)
            start, last_in_frame = cursor + len(frame), 0
            if not text.startswith(frame, cursor):  # a template may move part of an answer, such as reasoning, into it
                start = cursor + len(commonprefix([text[cursor:start], frame]))  # noqa: RUF071  These are not paths.
                last_in_frame = max((match.end() for match in end_token.finditer(frame)), default=0)
            end = next(islice(end_token.finditer(text, start), len(end_token.findall(between)), None), None)
            framed_end = end_token.search(next_frame)
            if end is None or framed_end is None or start - cursor < last_in_frame:
                raise BadRow("the model's chat template renders it so that its answer cannot be found.")
            spans.append((start - len(self.lead) * text.endswith(self.lead, 0, start), end.end()))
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
        message: dict[str, Any] = {"role": turn.role}
        if turn.reasoning:  # templates read one name or the other
            message |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning.text)
        if turn.role == "assistant":
            turn = Turn.of(turn.role, turn.text + self._answer_ending(next_role))
        if not self._takes_parts:
            return message | {"content": turn.text}
        content = [{"type": "text", "text": p.text} if isinstance(p, Text) else _medium(p) for p in turn.parts]
        return message | {"content": content}

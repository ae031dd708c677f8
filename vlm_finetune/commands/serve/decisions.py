"""Parses a request to `/v1/decisions` into rows with choices, and writes the reply.

The names are those of the `openai` client's `decisions.create`.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vlm_finetune.commands.serve import limits
from vlm_finetune.commands.serve.chat_request import ChatRequest, RequestObject, in_training_order, parsed
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.row import Generation, Row, Text
from vlm_finetune.engine.generation.choices import MOST_CHOICES, Choices

_YES, _NO = ("yes", "Yes", "Yes."), ("no", "No", "No.")
_STAND_IN = "\ue000"
"""Stands for the question while the input is read, so that the run's own prompt does not take its place."""


class _InputText(RequestObject):
    type: Literal["input_text", "output_text"]
    text: str

    def for_chat(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


class _InputImage(RequestObject):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"

    def for_chat(self) -> dict[str, Any]:
        return {"type": "image_url", "image_url": self.image_url}


def _as_parts(given: Any) -> Any:
    return [{"type": "input_text", "text": given}] if isinstance(given, str) else given


class _Message(RequestObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[_InputText | _InputImage, Field(discriminator="type")]], BeforeValidator(_as_parts)
    ] = Field(max_length=limits.MAX_PARTS, fail_fast=True)


class _Question(RequestObject):
    """Represents one question. Each kind says which texts the model chooses from, and what their probabilities mean."""

    name: str | None = None
    instructions: Annotated[list[_InputText], BeforeValidator(_as_parts)] = Field(min_length=1, fail_fast=True)

    def options(self) -> Sequence[tuple[str, str]]:
        """Return the text and the description of each choice."""
        raise NotImplementedError

    def result(self, probabilities: list[float]) -> dict[str, Any]:
        """Return the fields of the answer, from the probability of each of the `options`."""
        raise NotImplementedError

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        texts = [text.strip() for text, _ in self.options()]
        if not all(texts) or len(set(texts)) < len(texts) or max(map(len, texts)) > limits.MAX_CHOICE_CHARACTERS:
            raise ValueError(f"its choices must differ, and have 1 to {limits.MAX_CHOICE_CHARACTERS:,} characters")
        return self

    @property
    def text(self) -> str:
        """Return what the model is asked: the instructions, and a line for each choice if any has a description."""
        lines = [part.text for part in self.instructions]
        if any(description for _, description in self.options()):
            lines += [f"{text}: {description}" if description else text for text, description in self.options()]
        return "\n".join(lines)

    @property
    def choices(self) -> Choices:
        return Choices.listed([text for text, _ in self.options()])


class _Predicate(_Question):
    type: Literal["predicate"]

    def options(self) -> Sequence[tuple[str, str]]:
        return [(text, "") for text in (*_YES, *_NO)]

    def result(self, probabilities: list[float]) -> dict[str, Any]:
        return {"probability": min(sum(probabilities[: len(_YES)]), 1.0)}


class _Option(RequestObject):
    value: str | bool
    description: str = ""


class _Choice(_Question):
    type: Literal["choice"]
    given: list[_Option] = Field(alias="choices", min_length=2, max_length=MOST_CHOICES, fail_fast=True)

    def options(self) -> Sequence[tuple[str, str]]:
        return [(o.value if isinstance(o.value, str) else json.dumps(o.value), o.description) for o in self.given]

    def result(self, probabilities: list[float]) -> dict[str, Any]:
        pairs = list(zip(self.given, probabilities, strict=True))
        best, confidence = max(pairs, key=lambda pair: pair[1])
        listed = [{"value": option.value, "probability": probability} for option, probability in pairs]
        return {"choice": best.value, "confidence": confidence, "probabilities": listed}


class _Level(RequestObject):
    label: str
    description: str = ""


class _Score(_Question):
    type: Literal["score"]
    levels: list[_Level] = Field(min_length=2, max_length=MOST_CHOICES, fail_fast=True)

    def options(self) -> Sequence[tuple[str, str]]:
        return [(level.label, level.description) for level in self.levels]

    def result(self, probabilities: list[float]) -> dict[str, Any]:
        listed = [
            {"label": level.label, "value": number, "probability": probabilities[number]}
            for number, level in enumerate(self.levels)
        ]
        score = sum(number * probability for number, probability in enumerate(probabilities))
        return {"score": score, "confidence": max(probabilities), "probabilities": listed}


class DecisionRequest(RequestObject):
    """Contains the body of a request: one input, and the questions about it."""

    model: str = ""
    input: Annotated[
        list[_Message],
        BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    ] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    questions: list[Annotated[_Predicate | _Choice | _Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=limits.MAX_QUESTIONS, fail_fast=True
    )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if sum(len(question.options()) for question in self.questions) > limits.MAX_CHOICES:
            raise ValueError(f"its questions have over {limits.MAX_CHOICES:,} choices together")
        return self

    def row(self, settings: DataSettings) -> Row:
        """Return the input as a row that ends with a user's turn, to which `rows` adds each question."""
        messages: list[dict[str, Any]] = [
            {"role": message.role, "content": [part.for_chat() for part in message.content]} for message in self.input
        ]
        if messages[-1]["role"] != "user":
            messages.append({"role": "user", "content": []})
        messages[-1]["content"].append({"type": "text", "text": _STAND_IN})
        chat = parsed(ChatRequest, json.dumps({"messages": messages, "tools": []}).encode())
        return chat.row(replace(settings, suffix=None))

    def rows(self, row: Row, settings: DataSettings, images_first: bool | None) -> list[Row]:
        """Return one row for each question, from the result of `row` after its files have been found."""
        *earlier, last = row.turns
        *before, end = last.parts
        assert isinstance(end, Text)
        start = end.text.removesuffix(_STAND_IN)
        separator = "\n" if last.text.removesuffix(_STAND_IN).strip() and not start.endswith("\n") else ""
        turns = (replace(last, parts=(*before, Text(start + separator + each.text))) for each in self.questions)
        rows = (replace(row, turns=(*earlier, turn)).with_suffix(settings.suffix) for turn in turns)
        return [in_training_order(asked, images_first) for asked in rows]

    def reply(self, model: str, answers: Sequence[Generation]) -> dict[str, Any]:
        """Return the JSON body of the response. Each question's prompt counts in the usage, though they share work."""
        results = [
            {"type": question.type, "name": question.name} | question.result([*(answer.probabilities or {}).values()])
            for question, answer in zip(self.questions, answers, strict=True)
        ]
        tokens = sum(answer.prompt_tokens for answer in answers)
        usage = {
            "input_tokens": tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tokens,
        }
        return {"model": model, "answers": results, "usage": usage}

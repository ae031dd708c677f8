"""Parses and checks a request to `/v1/chat/completions`, and turns it into a row as `predict` would read it."""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_serializer, model_validator

from vlm_finetune.commands.serve import limits
from vlm_finetune.commands.serve.replies import Refusal
from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.index.reading import open_reader
from vlm_finetune.data.layouts import PLAIN_LAYOUTS, NoQuestion, Reading, read_example
from vlm_finetune.data.layouts.placing import TAGS
from vlm_finetune.data.row import BadRow, Generation, Row, Text, ToolCall, Tools, Turn
from vlm_finetune.engine.generation.generator import Sampling
from vlm_finetune.runs.provenance import images_come_first
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn

_IGNORED_KEYS = (
    *("user", "name", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation", "cache_control"),
    *("prompt_cache_breakpoint", "parsed", "parsed_arguments", "filename", "phase"),
)
"""Keys of OpenAI's API that cannot change an answer."""
_NEUTRAL_VALUES = {
    **{"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "top_logprobs": 0},
    **{"modalities": ["text"], "top_k": -1, "min_p": 0, "repetition_penalty": 1, "skip_special_tokens": False},
    **{"reasoning_effort": "none", "verbosity": "medium"},
}
"""Parameters that we do not support. Each is accepted only with this value, at which it has no effect."""
_NOT_A_PATH = re.compile(r"data:[\w/+.-]*[;,]|https?://")
_SAMPLED_RECORDS = 200
_HIDDEN_BRACKET = "\U0010fffd"
Request = TypeVar("Request", bound=BaseModel)


class RequestObject(BaseModel):
    """Validates a JSON object in a request, as the base class of all of them.

    A key that could change the answer is either used or refused.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_keys_without_effect(cls, given: Any) -> Any:
        """Remove nulls, and the unsupported keys that have no effect. Validation refuses other unknown keys."""
        if not isinstance(given, dict):
            return given
        supported = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for key, value in given.items():
            has_no_effect = key in _IGNORED_KEYS or value in ([], {}, _NEUTRAL_VALUES.get(key))
            if value is not None and (key in supported or not has_no_effect):
                kept[key] = value
        return kept


class _TextPart(RequestObject):
    """Represents a piece of text in a message."""

    type: Literal["text"]
    text: str


class _Address(RequestObject):
    """Contains the data URI or the URL of an image or a video."""

    url: str
    detail: str = "auto"
    """Ignored: the run's image budget always decides the size."""


_AddressOrUrl = Annotated[_Address, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class _ImagePart(RequestObject):
    """Represents an image or a document in a message."""

    type: Literal["image_url"]
    image_url: _AddressOrUrl


class _VideoPart(RequestObject):
    """Represents a video in a message."""

    type: Literal["video_url"]
    video_url: _AddressOrUrl


class _File(RequestObject):
    """Contains a document, as a data URI or as bare base64."""

    file_data: str


class _FilePart(RequestObject):
    """Represents a PDF in a message."""

    type: Literal["file"]
    file: _File

    @model_serializer
    def _as_image_part(self) -> dict[str, Any]:
        content = self.file.file_data
        url = content if content.startswith("data:") else f"data:application/pdf;base64,{content}"
        return {"type": "image_url", "image_url": {"url": url}}


class _Message(RequestObject):
    """Represents one turn of the chat. Content that is a plain string is read as a single text part."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[_TextPart | _ImagePart | _VideoPart | _FilePart, Field(discriminator="type")]],
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ] = Field([], min_length=1, fail_fast=True)
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str = ""


class _Function(RequestObject):
    """Represents a function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)
    """Accepted, but the arguments are held to their schema only if `tool_choice` names the tool."""


class _Tool(RequestObject):
    """Represents one item of a request's `tools`."""

    type: Literal["function"]
    function: _Function


class _Schema(RequestObject):
    """Contains the `json_schema` object of a response format. The answer always follows it, whatever `strict` says."""

    content: dict[str, Any] = Field(alias="schema")
    description: str = ""
    strict: bool = True


class _Format(RequestObject):
    """Represents a request's `response_format`: free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _check_schema_is_given(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the key json_schema go together")
        return self


class _StreamOptions(RequestObject):
    """Represents a request's `stream_options`, which say whether the stream ends with the token counts."""

    include_usage: bool = False


class ChatRequest(RequestObject):
    """Contains the body of a request, with the parameters of OpenAI's API that this server supports."""

    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    response_format: _Format | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1000)]],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    ] = Field([], max_length=16)
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _within_limits(cls, given: Any) -> Any:
        """Count the request's parts before they are validated, which takes much longer."""
        messages = given.get("messages") if isinstance(given, dict) else None
        if not isinstance(messages, list):
            return given
        _require_at_most(limits.MAX_MESSAGES, len(messages), "messages", "messages")
        parts, calls = _listed(messages, "content"), _listed(messages, "tool_calls")
        _require_at_most(limits.MAX_PARTS, len(parts) + len(calls), "content parts and tool calls", "messages")
        tools = json.dumps([given.get("tools"), calls], ensure_ascii=False)
        _require_at_most(limits.MAX_TOOL_CHARACTERS, len(tools), "characters of tools and tool calls", "tools")
        schema = json.dumps(given.get("response_format"), ensure_ascii=False)
        _require_at_most(limits.MAX_SCHEMA_CHARACTERS, len(schema), "characters of schema", "response_format")
        return given

    @property
    def required_tool(self) -> _Function | None:
        """Return the tool that `tool_choice` says must be called, or None."""
        if self.tool_choice in ("auto", "none"):
            return None
        named = self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None
        fitting = [tool.function for tool in self.tools or () if named in (None, tool.function.name)]
        if len(fitting) != 1:
            raise Refusal(
                400, "tool_choice must be auto or none, or mean exactly one of the tools.", param="tool_choice"
            )
        return fitting[0]

    @property
    def changes_calls(self) -> bool:
        """Return whether `with_calls_as_asked` may change an answer, which then cannot be streamed in pieces."""
        return self.required_tool is not None or not self.parallel_tool_calls

    def with_calls_as_asked(self, answer: Generation) -> Generation:
        """Return the answer as a call of the required tool, or with only its first call if no more are allowed."""
        if self.required_tool and answer.finished:
            return replace(answer, text="", calls=(ToolCall(self.required_tool.name, answer.text),))
        return answer if self.parallel_tool_calls or not answer.calls else replace(answer, calls=answer.calls[:1])

    def sampling(self, default: Sampling) -> Sampling:
        """Return the settings with which to generate the request's answer.

        The token limit and the schema come from `default` unless it has its own.
        """
        limit = self.max_completion_tokens or self.max_tokens or default.max_new_tokens
        schema, form = default.schema, self.response_format
        if form:
            any_object = {"type": "object"} if form.type == "json_object" else None
            schema = form.json_schema.content if form.json_schema else any_object
        if self.required_tool and not (form and schema):
            schema = self.required_tool.parameters or {"type": "object", "additionalProperties": False}
        elif self.tools and self.tool_choice != "none" and schema is not None:
            raise Refusal(400, "An answer with a JSON schema cannot call tools. Send only one of them.", param="tools")
        return replace(
            default,
            max_new_tokens=limit,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            schema=schema,
            stop=tuple(self.stop),
        )

    def row(self, settings: DataSettings) -> Row:
        """Return the request as a row, whose images are still data URIs or URLs. Raise `BadRow` if it names a file."""
        if self.messages[-1].role in ("system", "developer", "assistant"):
            raise BadRow("its last message is not a user's or a tool's, and an answer cannot be continued.")
        fields = self.model_dump(include={"messages", "tools"}, exclude_defaults=True)
        if self.tool_choice == "none":
            fields["tools"] = []
        # Without an image, a text such as <img>a.png</img> is the user's own, and says nothing about where one stands.
        texts = [part for message in fields["messages"] for part in message.get("content", ())]
        texts = texts if all(part["type"] == "text" for part in texts) else []
        for part in texts:
            part["text"] = TAGS.sub(lambda tag: tag[0].replace("<", _HIDDEN_BRACKET), part["text"])
        try:
            reading = read_example(fields, replace(settings, layout="messages"), for_training=False)
        except NoQuestion as problem:
            raise BadRow("it has no question, and the run has no --prompt to take its place.") from problem
        # The row is checked and not the request, because a tag in the text can name a file too.
        images = reading.row.references
        _require_at_most(limits.MAX_IMAGES, len(images), "images and videos", "messages")
        if not all(isinstance(image.source, str) and _NOT_A_PATH.match(image.source) for image in images):
            raise BadRow("this server opens no files. Send each image as a data URI: data:image/png;base64,...")
        turns = map(_with_brackets, reading.row.turns) if texts else reading.row.turns
        return replace(reading.row, location="the request", turns=tuple(turns))


def _with_brackets(turn: Turn) -> Turn:
    parts = (Text(part.text.replace(_HIDDEN_BRACKET, "<")) if isinstance(part, Text) else part for part in turn.parts)
    return replace(turn, parts=tuple(parts))


def parsed(kind: type[Request], body: bytes) -> Request:
    """Parse a request's JSON body. Raise a `Refusal` that names the first wrong parameter."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200] or None
        if problem["type"] == "extra_forbidden":
            message = f"This server does not support {param}. Leave it out."
            raise Refusal(400, message, "unsupported_parameter", param) from error
        raise Refusal(400, f"{param or 'The body'}: {problem['msg'][:500]}.", param=param) from error


def _listed(messages: list[Any], key: str) -> list[Any]:
    """Return the items of all the lists that the messages have under this key."""
    values = (message.get(key) for message in messages if isinstance(message, dict))
    return [item for value in values if isinstance(value, list) for item in value]


def _require_at_most(limit: int, count: int, what: str, param: str) -> None:
    """Raise a `Refusal` if `count` is over `limit`. `what` names the things that were counted."""
    if count > limit:
        raise Refusal(400, f"The request has {count:,} {what}, and the limit is {limit:,}. Send fewer.", param=param)


def trained_with_images_first(run: SavedRun) -> bool | None:
    """Return whether the run's training rows had the image before the question.

    Return None if requests should keep their own order, because the run was not trained on plain columns that all had
    one order.
    """
    if run.is_bare or not run.spec.reads_images:
        return None
    if run.provenance and run.provenance.layouts is not None:
        return run.provenance.images_first if _has_plain(run.provenance.layouts) else None
    # Runs of version 0.1 did not record the order, so it is read from their rows.
    readings = _sample_of_training_rows(run)
    if readings:
        is_plain = _has_plain(reading.layout for reading in readings)
        return images_come_first(reading.row for reading in readings) if is_plain else None
    warn(
        "The run does not record whether its rows had the image or the text first, and its dataset is not on this "
        "machine. Requests keep their order, so send the parts as they were in training."
    )
    return None


def in_training_order(row: Row, images_first: bool | None) -> Row:
    """Return the row with the text and the images of each user turn in the order that the run was trained on."""
    if images_first is None:
        return row
    return replace(row, turns=tuple(_reordered(turn, images_first) for turn in row.turns))


def _reordered(turn: Turn, images_first: bool) -> Turn:
    """Swap a user turn's text and images if they are in the wrong order. Interleaved parts stay as they are."""
    tools = tuple(part for part in turn.parts if isinstance(part, Tools))
    shown = (part for part in turn.parts if not isinstance(part, Tools) and part != Text(""))
    groups = [tuple(parts) for _, parts in groupby(shown, lambda part: isinstance(part, Text))]
    if turn.role != "user" or len(groups) != 2 or isinstance(groups[0][0], Text) != images_first:
        return turn
    return replace(turn, parts=(*groups[1], *groups[0], *tools))


def _has_plain(layouts: Iterable[str]) -> bool:
    """Return True if any layout consists of plain columns, where our code chose the order of image and question."""
    return any(layout in PLAIN_LAYOUTS for layout in layouts)


def _sample_of_training_rows(run: SavedRun) -> list[Reading]:
    """Return the first rows of each training dataset.

    The list is empty unless all datasets are local, because starting a server must not download data.
    """
    readings = []
    for data in (component.data for component in mix_components(run.settings.data)):
        try:
            if not (data.dataset and Path(data.dataset).expanduser().exists()):
                return []
            reader = open_reader(data.dataset, data.split, replace(run.settings, data=data))
            for record in islice(reader.source.records(), _SAMPLED_RECORDS):
                readings += [reading for _, reading in reader.entries(record) if isinstance(reading, Reading)]
        except (UserError, OSError):
            return []
    return readings

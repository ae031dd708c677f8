"""A request to `/v1/chat/completions`, read as `predict` reads a row of `messages`."""

import json
import re
import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from vlm_finetune.commands.serve import limits
from vlm_finetune.commands.serve.replies import Refusal
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts import Unrecognised, read_example
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.engine.generation.generator import Sampling

_WITHOUT_EFFECT = (
    *("user", "name", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation", "cache_control"),
)
_ONLY_AS = {
    **{"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "top_logprobs": 0},
    **{"modalities": ["text"], "tool_choice": "auto", "parallel_tool_calls": True, "strict": False},
}
"""Parameters that we lack, each with the value that asks for nothing."""
_NOT_A_PATH = re.compile(r"data:[\w/+.-]*[;,]|https?://")


class _Object(BaseModel):
    """A key that could change the answer is honoured or refused."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own = {field.alias or name for name, field in cls.model_fields.items()}
        return {
            key: value
            for key, value in given.items()
            if value is not None
            and (key in own or not (key in _WITHOUT_EFFECT or value in ([], {}, _ONLY_AS.get(key))))
        }


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Address(_Object):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"
    """All mean the run's image budget."""


_AddressOrUrl = Annotated[_Address, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class _ImagePart(_Object):
    type: Literal["image_url"]
    image_url: _AddressOrUrl


class _VideoPart(_Object):
    type: Literal["video_url"]
    video_url: _AddressOrUrl


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[_TextPart | _ImagePart | _VideoPart, Field(discriminator="type")]],
        BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
    ] = Field([], min_length=1, fail_fast=True)
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str = ""


class _Function(_Object):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


class _Schema(_Object):
    content: dict[str, Any] = Field(alias="schema")
    description: str = ""
    strict: bool = True


class _Format(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the key json_schema go together")
        return self


class _StreamOptions(_Object):
    include_usage: bool = False


class ChatRequest(_Object):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    response_format: _Format | None = None
    tools: list[_Tool] | None = None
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

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            param = ".".join(map(str, problem["loc"]))[:200] or None
            if problem["type"] == "extra_forbidden":
                message = f"This server does not support {param}. Leave it out."
                raise Refusal(400, message, "unsupported_parameter", param) from error
            raise Refusal(400, f"{param or 'The body'}: {problem['msg'][:500]}.", param=param) from error

    def sampling(self, default: Sampling) -> Sampling:
        limit, schema = self.max_completion_tokens or self.max_tokens or default.max_new_tokens, default.schema
        if form := self.response_format:
            any_object = {"type": "object"} if form.type == "json_object" else None
            schema = form.json_schema.content if form.json_schema else any_object
        if self.tools and schema is not None:
            raise Refusal(400, "An answer that is held to a schema cannot call tools. Keep one.", param="tools")
        return Sampling(limit, self.temperature, self.top_p, self.seed, schema)

    def row(self, settings: DataSettings) -> Row:
        """The request as a row, whose images are still data URIs or URLs."""
        if self.messages[-1].role in ("system", "developer", "assistant"):
            raise BadRow("its last message is not a user's or a tool's, and an answer cannot be continued.")
        fields = self.model_dump(include={"messages", "tools"}, exclude_defaults=True)
        try:
            reading = read_example(fields, replace(settings, layout="messages"), for_training=False)
        except Unrecognised as problem:
            raise BadRow("it has no question, and the run has no --prompt to take its place.") from problem
        # Checked in the row and not in the request, since a tag in the text can name a file too.
        images = reading.row.references
        _require_at_most(limits.MAX_IMAGES, len(images), "images and videos", "messages")
        if not all(isinstance(image.source, str) and _NOT_A_PATH.match(image.source) for image in images):
            raise BadRow("this server opens no files. Send each image as a data URI: data:image/png;base64,...")
        return replace(reading.row, location="the request")


def _listed(messages: list[Any], key: str) -> list[Any]:
    """The items of all the lists that the messages have under this key."""
    values = (message.get(key) for message in messages if isinstance(message, dict))
    return [item for value in values if isinstance(value, list) for item in value]


def _require_at_most(limit: int, count: int, what: str, param: str) -> None:
    if count > limit:
        raise Refusal(400, f"The request has {count:,} {what}, and the limit is {limit:,}. Send fewer.", param=param)

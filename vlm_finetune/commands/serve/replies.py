"""Writes answers and errors in the formats of OpenAI's API."""

import json
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response

from vlm_finetune.data.row import BadRow, Generation
from vlm_finetune.engine.generation.schema import SchemaDeadEnd
from vlm_finetune.utils.errors import RunError, UserError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s('"])(?:~?/[^\s/]+/|[A-Za-z]:\\)\S*\w""")


@dataclass
class Refusal(Exception):
    """Represents an error that is sent to the client, with an HTTP status and the fields of OpenAI's error object."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: Exception, model_names: Iterable[str] = ()) -> "Refusal":
        """Convert any error to what the client is told. No local path is shown, such as one in `model_names`."""
        if isinstance(error, Refusal):
            return error
        message = str(error).rstrip()
        for name in sorted((name for name in model_names if re.search(r"[/\\]", name)), key=len, reverse=True):
            message = re.sub(rf"(?:([Tt])he model )?{re.escape(name)}", lambda m: f"{m[1] or 't'}he model", message)
        message = _ABSOLUTE_PATH.sub("a local file", message)
        message += "" if message.endswith((".", "?")) else "."
        if isinstance(error, BadRow):
            return cls(400, f"Cannot answer the request: {message}", param="messages")
        if isinstance(error, SchemaDeadEnd):
            return cls(400, f"{message} Send a simpler schema.", param="response_format")
        if isinstance(error, UserError | RunError):
            return cls(400 if isinstance(error, UserError) else 500, message)
        return cls(500, "The server failed. Its log has the cause.")

    def body(self) -> dict[str, Any]:
        """Return the error as OpenAI's JSON object."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        # JSONResponse would fail if the message quotes half of a character, which only an ASCII escape can carry.
        return Response(json.dumps(self.body()), self.status, _HEADERS.get(self.status), "application/json")


@dataclass(frozen=True)
class Reply:
    """Formats the response to one request, either whole or as a stream. All its chunks share one id."""

    model: str
    with_confidence: bool
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, answer: Generation) -> dict[str, Any]:
        """Return the JSON body of a response that is not streamed."""
        message = {"role": "assistant", "refusal": None} | _calls(answer)
        message["content"] = answer.text if answer.text or not answer.calls else None
        return self._body("chat.completion", [self._choice(answer, message=message)], usage=_usage(answer))

    def piece(self, **delta: Any) -> str:
        """Return one chunk of a stream, whose `delta` has these fields."""
        return self._chunk([self._choice(None, delta=delta)])

    def ending(self, answer: Generation, with_usage: bool) -> str:
        """Return the last chunks of a stream: the tool calls, the finish reason, the usage if wanted, and [DONE]."""
        calls = self.piece(**_calls(answer)) if answer.calls else ""
        usage = self._chunk([], usage=_usage(answer)) if with_usage else ""
        return calls + self._chunk([self._choice(answer, delta={})]) + usage + "data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return event(self._body("chat.completion.chunk", choices, **more))

    def _choice(self, answer: Generation | None, **content: Any) -> dict[str, Any]:
        reason = _finish_reason(answer) if answer else None
        confidence: dict[str, Any] = {"confidence": answer.confidence} if answer and self.with_confidence else {}
        if answer and answer.field_confidence is not None:
            confidence["field_confidence"] = answer.field_confidence
        return {"index": 0, **content, "logprobs": None, "finish_reason": reason, **confidence}

    def _body(self, kind: str, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices, **more}


def event(body: dict[str, Any]) -> str:
    """Format a JSON object as one server-sent event."""
    return f"data: {json.dumps(body)}\n\n"


def _finish_reason(answer: Generation) -> str:
    if not answer.finished:
        return "length"
    return "tool_calls" if answer.calls else "stop"


def _calls(answer: Generation) -> dict[str, Any]:
    """Return the `tool_calls` field of a message, or an empty dict if the answer calls no tool."""
    functions = [{"name": call.name, "arguments": call.arguments} for call in answer.calls or ()]
    calls = [
        {"index": index, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return {"tool_calls": calls} if calls else {}


def _usage(answer: Generation) -> dict[str, int]:
    """Return the token counts of an answer. The end token counts as generated."""
    read = answer.prompt_tokens
    written = len(answer.token_ids) + (answer.end_token is not None)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

"""Writes a row as a request of OpenAI's API, and reads the reply as a `Generation`."""

import base64
import io
import json
from itertools import accumulate
from math import exp, nan
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from vlm_finetune.data.media.clips import load_frames
from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.row import (
    BadRow,
    Generation,
    MediaFile,
    Row,
    Text,
    ToolCall,
    Turn,
    VideoFile,
    split_reasoning,
    uses_tools,
)
from vlm_finetune.engine.generation.fields import field_confidence
from vlm_finetune.engine.generation.sampling import Sampling

Json = dict[str, Any]
_PAGE_SIDE = 2048


def chat_request(row: Row, sampling: Sampling) -> Json:
    """Return the arguments of `chat.completions.create` for a row's prompt, without the model."""
    messages: list[Json] = []
    unanswered_calls: list[str] = []
    for number, turn in enumerate(row.prompt):
        message: Json = {"role": turn.role, "content": _parts(turn) if turn.media else turn.text}
        if turn.role == "tool" and unanswered_calls:
            message["tool_call_id"] = unanswered_calls.pop(0)
        if turn.calls:
            unanswered_calls = [f"call{number:03}{place:02}" for place in range(len(turn.calls))]
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call_id, call in zip(unanswered_calls, turn.calls, strict=True)
            ]
        messages.append(message)
    request: Json = {"messages": messages, "max_completion_tokens": sampling.max_new_tokens, "temperature": 0}
    if row.tools:
        request["tools"] = row.tools.listed
    if sampling.schema is not None:
        schema = {"name": "answer", "schema": sampling.schema}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    return request | ({"logprobs": True} if sampling.with_confidence else {})


def chat_answer(reply: Json, row: Row, sampling: Sampling) -> Generation:
    """Return the answer in a chat completion. Raise `BadRow` if the server gave none, or only a part of one."""
    choice = reply["choices"][0]
    message, is_cut = {"content": None} | choice["message"], choice.get("finish_reason") == "length"
    if message.get("refusal") or choice.get("finish_reason") == "content_filter":
        raise BadRow(f"the model declined to answer: {message.get('refusal') or 'its content filter stopped it'}")
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = tuple(ToolCall(function["name"], _as_object(function["arguments"])) for function in functions)
    has_no_answer = message["content"] is None and not calls and not is_cut
    if has_no_answer or choice.get("finish_reason") in ("abort", "error"):
        raise BadRow(f"it stopped without a whole answer, for the reason {choice.get('finish_reason')!r}.")
    content = message["content"] or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")
    tokens = (choice.get("logprobs") or {}).get("content") or []
    log_probs = [token["logprob"] for token in tokens]
    if sampling.with_confidence and text and not tokens:
        raise BadRow("the server sent no log-probabilities. Drop --confidence.")
    without_tokens = 0.0 if sampling.with_confidence else nan  # with 0, an empty answer sorts as least sure
    pieces = [bytes(token.get("bytes") or token["token"].encode()) for token in tokens]
    texts = [written.decode(errors="ignore") for written in accumulate(pieces)]
    return Generation(
        [],
        split_reasoning(text)[1].strip(),
        finished=not is_cut,
        confidence=min(exp(sum(log_probs)), 1.0) if tokens else without_tokens,
        calls=calls if uses_tools(row.turns) else None,
        field_confidence=field_confidence(texts[-1], list(map(len, texts)), log_probs) if tokens else None,
    )


def decision_request(row: Row, sampling: Sampling) -> Json:
    """Return the arguments of `decisions.create` for a row with choices, without the model."""
    assert sampling.choices is not None
    if uses_tools(row.turns):
        raise BadRow("it has tools, which a request with choices cannot have.")
    *earlier, last = row.prompt
    messages = []
    for turn in (*earlier, Turn("user", last.media)):
        parts = [
            {"type": "input_text", "text": part["text"]}
            if part["type"] == "text"
            else {"type": "input_image", "image_url": part["image_url"]["url"]}
            for part in _parts(turn)
        ]
        messages.append({"role": turn.role, "content": parts if turn.media else turn.text})
    choices = [{"value": choice} for choice in sampling.choices.of(row)]
    return {"input": messages, "questions": [{"type": "choice", "instructions": last.text, "choices": choices}]}


def decision_answer(reply: Json, row: Row, sampling: Sampling) -> Generation:
    """Return the answer in a decision. Raise `BadRow` if the server declined to give one."""
    (answer,) = reply["answers"]
    if answer["type"] == "refusal":
        raise BadRow("the model declined to answer.")
    probabilities = {entry["value"]: entry["probability"] for entry in answer["probabilities"]}
    text = answer["choice"]
    return Generation([], text, finished=True, confidence=probabilities[text], probabilities=probabilities)


def _as_object(arguments: str) -> str:
    """Return a call's arguments. If the model wrote broken JSON, return an object that no reference has."""
    try:
        return arguments if isinstance(json.loads(arguments), dict) else json.dumps({"": arguments})
    except ValueError:
        return json.dumps({"": arguments})


def _parts(turn: Turn) -> list[Json]:
    """Return the texts and the images of a turn, in order. A video is sent as its frames."""
    parts: list[Json] = []
    for part in turn.parts:
        if isinstance(part, Text) and part.text:
            parts.append({"type": "text", "text": part.text})
        elif isinstance(part, MediaFile):
            urls = map(_png_url, load_frames(part)) if isinstance(part, VideoFile) else [_image_url(part)]
            parts += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return parts


def _image_url(image: MediaFile) -> str:
    """Return a data URI of the pixels that a model on this machine would get.

    An ordinary JPEG is sent as it is, since it would be many times larger as a PNG. One with EXIF data is not: a server
    may ignore its rotation, and the data can say where the photo was taken.
    """
    picture = load_image(image.scaled(_PAGE_SIDE / max(image.width, image.height)))
    if image.page is None and not image.is_scalable:
        with Image.open(image.path) as file:
            has_secrets = {ExifTags.Base.Orientation, ExifTags.Base.GPSInfo} & file.getexif().keys()
            if file.format == "JPEG" and file.mode in ("RGB", "L") and not has_secrets:
                return _data_url("jpeg", Path(image.path).read_bytes())
    return _png_url(picture)


def _png_url(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=3)
    return _data_url("png", content.getvalue())


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

"""Reads a turn's content: text, or parts as OpenAI, Anthropic, Gemini, Bedrock and LLaMA-Factory write them."""

from typing import Any

from vlm_finetune.data.column_names import chosen_names, plain_name
from vlm_finetune.data.layouts.calls import read_calls
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.placing import page_choice, take_page
from vlm_finetune.data.layouts.unsupported_keys import LOSS_KEY, refusal, refuse_in_turn
from vlm_finetune.data.layouts.values import IMAGE_KEYS, image_of, text_of
from vlm_finetune.data.layouts.videos import VIDEO_PARTS, video_part
from vlm_finetune.data.media.images import may_have_pages
from vlm_finetune.data.row import BadRow, ImageReference, Part, Reasoning, Text, VideoReference

_TEXT = ("text", "input_text", "output_text")
_IMAGE = ("image", "image_url", "input_image", "image_path", "image_base64")
_DOCUMENT = ("file", "input_file", "document", "pdf")
_REASONING = ("reasoning", "thinking", "reasoning_content", "think")
_OTHER = ("tool_use", "tool_call", "tool_result", *VIDEO_PARTS, "audio", "audio_url", "input_audio", "refusal")
_WORDS = ("text", "value", "content")
_FILES = ("filedata", "file_data", "inlinedata", "inline_data")
_SOURCES = (*_IMAGE, "url", "path", "source", "base64", *_FILES, *_DOCUMENT, "file_url")
_BESIDE_TEXT = {"type", "text", "value", "index", "annotations", "cache_control", "citations", "logprobs"}


def read_parts(content: Any, holder: Cells, key: str) -> list[Part]:
    """Return the parts of a turn's content, which stands under `key` in `holder`."""
    items = [content] if isinstance(content, dict) else content
    if not isinstance(items, list):
        return [Text(text_of(content, key))]
    parts = (_part(holder.inside(item, key)) if isinstance(item, dict) else Text(text_of(item, key)) for item in items)
    return [part for part in parts if part] or [Text("")]


def are_parts(content: Any, untyped: bool = False) -> bool:
    """Return whether content is a list of parts, and not a JSON answer that the model should learn to write.

    With `untyped`, parts without a `type` count too. Callers allow that where the question also had parts.
    """
    items = [content] if isinstance(content, dict) else content
    return isinstance(items, list) and bool(items) and all(_is_part(item, untyped) for item in items)


def _is_part(item: Any, untyped: bool) -> bool:
    """Return whether one item has the keys of a part of a turn. With `untyped`, it needs no `type`."""
    if not isinstance(item, dict):
        return False
    keys = {key for key, value in item.items() if value is not None and not LOSS_KEY.search(plain_name(key))}
    if item.get("type") is None:
        return untyped and keys in ({"text"}, {"reasoningContent"}, {"toolUse"})
    return keys <= _BESIDE_TEXT if item["type"] in _TEXT else item["type"] in _IMAGE + _REASONING + _OTHER


def _part(cells: Cells) -> Part | None:
    """Read one part: text, reasoning, an image, a video or a tool call. Return None for ignored reasoning."""
    kind = cells.take("type") or _kind(cells)
    if kind in _IMAGE + _DOCUMENT:
        part: Part = _image(cells)
    elif kind in VIDEO_PARTS:
        part = video_part(cells)
    elif kind in ("tool_use", "tool_call"):
        call = cells.take(cells.filled((kind, "value"))) or {name: cells.take(name) for name in cells.unread()}
        return read_calls(call, kind)[0]
    elif kind in _TEXT:
        key = cells.filled(_WORDS) or cells.first(_WORDS)
        if key is None:
            raise BadRow(f"a part of a turn has no text and no image: its keys are {', '.join(cells.names())}.")
        part = Text(text_of(cells.take_text(key), "text part"))
    elif kind in (*_REASONING, "thought", "reasoningcontent"):
        if kind in chosen_names(cells.settings.ignore_keys):
            return None
        cells.take("thought")
        thought = cells.take(cells.filled((*_WORDS, "thinking", kind)))
        while isinstance(thought, dict):
            thought = thought.get("reasoningText") or thought.get("text")
        part = Reasoning(text_of(thought or "", kind), kind)
    else:
        raise BadRow(f"a part of a turn has the type {kind!r}, and only text, images and videos can be trained.")
    for name, value in cells.unread().items():
        if LOSS_KEY.search(name) and isinstance(part, Text | Reasoning):
            raise refusal(f"a part of a turn has a {name} of {value}, and turns are trained whole", name)
    refuse_in_turn(cells)
    return part


def _kind(cells: Cells) -> str:
    """Return the type of a part that states none, from its keys.

    Reasoning is recognised even if the user ignores its key, so that it is never taken for the answer.
    """
    if cells.written("thought") or cells.written("reasoningContent"):
        return "thought" if cells.written("thought") else "reasoningcontent"
    if cells.filled(VIDEO_PARTS):
        return "video"
    if cells.filled(_SOURCES):
        return "image"
    return "text" if cells.filled(_WORDS) else next(iter(cells.unread()), "text")


def _image(cells: Cells) -> ImageReference | VideoReference:
    """Read a part that is an image or a file. Its MIME type may show that it is a video."""
    key = cells.filled((*_SOURCES, "value"))
    image, number = cells.take(key), str(cells.take("index"))
    is_video = False
    if isinstance(image, dict):
        medium = str(image.get("mimeType") or image.get("mime_type") or "image/")
        is_video = medium.startswith("video/")
        if not is_video and not medium.startswith(("image/", "application/pdf")):
            raise BadRow(
                f"a part of a turn is a file of the type {medium}, and only text, images and videos can be trained."
            )
        cells.inside(image, key or "").take_all((*IMAGE_KEYS, "data", "type", "mimeType", "mime_type", "media_type"))
        image = image if any(image.values()) else None
    source = image_of(image) if image else None
    if is_video:
        return VideoReference(source)
    page = page_choice(take_page(cells)) if may_have_pages(source or "") else None
    return ImageReference(source, int(number) if number.isdecimal() and len(number) < 9 else None, page)

"""Lists of turns: TRL and OpenAI `messages`, ShareGPT and LLaVA `conversations`, the_cauldron's `texts`."""

from dataclasses import dataclass
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.layouts.values import Cells, image_of, text_of, unpacked
from vlm_finetune.data.row import BadRow, ImageReference, Role, Turn

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_OTHER_PARTS = ("tool_use", "tool_result", "video", "video_url", "audio", "input_audio")


@dataclass(frozen=True)
class TurnList:
    columns: tuple[str, ...]

    def matches(self, cells: Cells, settings: DataSettings) -> bool:
        return bool(cells.peek(cells.first(self.columns)))

    def read(self, cells: Cells, settings: DataSettings) -> list[Turn]:
        column = cells.first(self.columns) or self.columns[0]
        value = unpacked(cells.take(column), column)
        if isinstance(value, str) and column == "messages":
            return [Turn.of("document", text_of(value, column))]
        return read_turns(value, column)


def read_turns(value: Any, column: str) -> list[Turn]:
    if not isinstance(value, list) or not value:
        raise BadRow(f"its {column} must be a list of turns.")
    return [turn for item in value for turn in _turns(item, column)]


def _turns(item: Any, column: str) -> list[Turn]:
    if isinstance(item, list) and len(item) == 2:
        item = {"user": item[0], "assistant": item[1]}
    if not isinstance(item, dict):
        raise BadRow(f"each turn of its {column} must be an object with a role and content.")
    cells = Cells(item)
    if cells.peek("tool_calls") or cells.peek("function_call"):
        raise BadRow("it has a tool call, and only text and images can be trained. Write the call as text.")
    speaker = cells.peek("role") or cells.peek("from")
    if speaker is None:
        named = [(role, name) for name, role in ROLES.items() if cells.peek(name) is not None]
        if not named:
            raise BadRow(f"a turn of its {column} has no role: its keys are {', '.join(item) or 'none'}.")
        return [Turn.of(role, *_parts(cells.peek(name), role)) for role, name in named]
    if (role := ROLES.get(str(speaker).strip().lower())) is None:
        raise BadRow(f"a turn has the role {speaker!r}. The roles are system, user (or human) and assistant (or gpt).")
    keys = [key for key in ("content", "value", "text") if key in cells]
    if not keys:
        raise BadRow(f"a turn has no content: its keys are {', '.join(item)}.")
    content = next((value for key in keys if (value := cells.peek(key)) is not None), "")
    return [Turn.of(role, *_parts(content, role), trained=role != "assistant" or _is_trained(cells))]


def _is_trained(cells: Cells) -> bool:
    for key in ("weight", "loss", "loss_scale"):
        if (value := cells.peek(key)) is None:
            continue
        if (word := str(value).strip().lower()) in ("0", "0.0", "false"):
            return False
        if word not in ("1", "1.0", "true"):
            raise BadRow(f"a turn has a {key} of {value}. A turn is trained (1) or not (0).")
    return True


def _parts(content: Any, role: Role) -> tuple[str | ImageReference, ...]:
    items = [content] if isinstance(content, dict) else content
    # An answer may itself be a JSON object or list.
    if not isinstance(items, list) or (role == "assistant" and not (items and all(map(_is_part, items)))):
        return (text_of(content, "content"),)
    return tuple(map(_part, items)) or ("",)


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    keys = {key for key, value in item.items() if value is not None}
    if item.get("type") in _TEXT_PARTS:
        return keys <= {"type", "text", "index", "annotations"}
    return item.get("type") in _IMAGE_PARTS + _OTHER_PARTS


def _part(item: Any) -> str | ImageReference:
    if not isinstance(item, dict):
        return text_of(item, "content")
    cells = Cells(item)
    image = next(filter(None, map(cells.peek, ("image", "image_url", "url", "path", "source"))), None)
    kind = cells.peek("type") or ("image" if image else "text")
    if kind in _TEXT_PARTS:
        return text_of(item.get("text", cells.peek("text")), "text part")
    if kind not in _IMAGE_PARTS:
        raise BadRow(f"a part of a turn has the type {kind!r}, and only text and images can be trained.")
    if isinstance(image, dict) and not any(image.values()):
        image = None
    source, number = image_of(image) if image else None, str(cells.peek("index"))
    return ImageReference(source, int(number) if number.isdecimal() and len(number) < 9 else None)

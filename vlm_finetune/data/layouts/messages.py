"""`messages`, with `images` beside them."""

from dataclasses import replace
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.conversation import IMAGE, BadRow, Conversation, Part, Turn
from vlm_finetune.data.layouts.values import images_of, text_of


def matches(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("messages"), list)


def read(fields: dict[str, Any], settings: DataSettings) -> Conversation:
    turns, images = [_turn(message) for message in fields["messages"]], images_of(fields)
    first_user = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if first_user is None:
        raise BadRow("it has no user turn.")
    if not any(IMAGE in turn.parts for turn in turns):
        turns[first_user] = replace(turns[first_user], parts=(IMAGE,) * len(images) + turns[first_user].parts)
    return Conversation(tuple(turns), images)


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict) or message.get("role") not in ("system", "user", "assistant"):
        raise BadRow("each message needs a role of system, user or assistant.")
    content = message.get("content")
    parts = map(_part, content) if isinstance(content, list) else [text_of(content, "content")]
    return Turn(message["role"], tuple(parts))


def _part(part: Any) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "image"):
        raise BadRow("each part of a message needs a type of text or image.")
    return IMAGE if kind == "image" else text_of(part.get("text"), "text")

"""Plain columns: image, question and answer, or image and text."""

from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.conversation import IMAGE, BadRow, Conversation, Turn
from vlm_finetune.data.layouts.values import images_of, text_of


def matches(fields: dict[str, Any]) -> bool:
    return bool(fields.keys() & {"question", "answer", "text"})


def read(fields: dict[str, Any], settings: DataSettings) -> Conversation:
    question = fields.get("question")
    if question in (None, ""):
        question = settings.prompt
    if question is None:
        raise BadRow("it has no question. Pass --prompt with the instruction for such rows.")
    images = images_of(fields)
    places, text = (IMAGE,) * len(images), text_of(question, "question")
    turns = [Turn("user", (text, *places) if settings.prompt_first else (*places, text))]
    if (answer := fields.get("answer", fields.get("text"))) is not None:
        turns.append(Turn("assistant", (text_of(answer, "answer"),)))
    return Conversation(tuple(turns), images)

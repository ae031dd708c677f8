"""From a record's columns to a Conversation. A new layout is one file and a line in this table."""

from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.conversation import BadRow, Conversation
from vlm_finetune.data.layouts import columns, messages

LAYOUTS = {"messages": messages, "columns": columns}


def read_conversation(fields: dict[str, Any], settings: DataSettings) -> Conversation:
    for layout in LAYOUTS.values():
        if layout.matches(fields):
            conversation: Conversation = layout.read(fields, settings)
            return conversation
    raise BadRow(f"its columns ({', '.join(fields)}) are no known layout. Use image, question and answer, or messages.")

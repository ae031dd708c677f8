"""What a model wrote, parted into its answer and its tool calls."""

from dataclasses import replace
from functools import lru_cache

from vlm_finetune.data.encoding.tool_calls import SYNTAXES, Schemas, Syntax
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Generation, Row, ToolCall, Turn, split_reasoning, uses_tools
from vlm_finetune.utils.terminal import warn

_PROBE = ToolCall("look", '{"count": 2, "place": "Oslo"}')


def with_calls(chat: ToolChatFormat, row: Row, generation: Generation) -> Generation:
    """Calls are looked for only where the row has tools, and never inside reasoning."""
    if not uses_tools(row.turns):
        return generation
    text = chat.without_opening(split_reasoning(generation.text)[1])
    syntax = syntax_of(chat)
    if syntax is None:
        return replace(generation, text=text)
    text, calls = syntax.parse(text, _schemas(row))
    return replace(generation, text=text, calls=tuple(calls))


@lru_cache(maxsize=4)
def syntax_of(chat: ToolChatFormat) -> Syntax | None:
    written = chat.written(Turn.of("assistant", _PROBE)).strip()
    for syntax in SYNTAXES.values():
        if syntax.parse(written, {}) == ("", [_PROBE]):
            return syntax
    warn(f"This model writes a tool call as {written!r}, which cannot be parsed. Calls stay text, and are not scored.")
    return None


def _schemas(row: Row) -> Schemas:
    functions = [tool["function"] for tool in row.tools.listed] if row.tools else []
    described = {each["name"]: each["parameters"] for each in functions if isinstance(each.get("parameters"), dict)}
    return {name: parameters.get("properties", parameters) for name, parameters in described.items()}

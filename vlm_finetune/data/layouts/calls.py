"""Reads tools, tool calls and results as OpenAI, ShareGPT, LLaMA-Factory, ms-swift, Hermes and Anthropic write them."""

import json
import re
from dataclasses import replace
from itertools import groupby
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import plain_name
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.unsupported_keys import REJECTED, refusal
from vlm_finetune.data.layouts.values import is_empty, parsed, parsed_if_like, text_of
from vlm_finetune.data.row import BadRow, Part, Row, Text, ToolCall, Turn, uses_tools
from vlm_finetune.data.tool_schemas import with_required_nulls

CALL_KEYS = ("tool_calls", "tool_call", "function_call", "function_calls")
PREDICTED_CALLS = "predicted_calls"
_TOOL_KEYS = ("tools", "functions", "available_tools", "available_functions")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)


def take_calls(cells: Cells, keys: tuple[str, ...] = CALL_KEYS) -> list[ToolCall]:
    """Read the tool calls under the first of these keys that has a value, and mark that key as read."""
    name = next((name for name in keys if name in cells.unread()), None)
    return read_calls(cells.take(name), name) if name else []


def read_calls(value: Any, key: str) -> list[ToolCall]:
    """Return the tool calls in a value, which is one call or a list of calls. `key` names it in messages."""
    return [_call(item, key) for item in _objects(value, key)]


def calls_in_text(content: Any, key: str) -> list[Part]:
    """Return the parts of a turn whose role is a tool call. Reasoning may come before the calls."""
    if not isinstance(content, str):
        return [*read_calls(content, key)]
    if _TAGGED_CALL.search(content):
        return _untagged(content)
    thought, end, calls = content.partition("</think>") if content.lstrip().startswith("<think>") else ("", "", content)
    return [Text(thought + end), *read_calls(calls, key)]


def looks_like_calls(value: Any) -> bool:
    """Return whether a value is an object with a name and arguments, or a list of such objects."""
    value = parsed_if_like(value, r"[\[{]")
    items = value if isinstance(value, list) else [value]
    named = (item.get("function", item) if isinstance(item, dict) else None for item in items)
    return bool(items) and all(isinstance(item, dict) and {"name", "arguments"} <= item.keys() for item in named)


def _objects(value: Any, key: str) -> list[Any]:
    """Return a list of objects from one object or a list of them, each of which may be JSON text."""
    value = parsed(value, key) if isinstance(value, str) else _without_nulls(value)
    items = value if isinstance(value, list) else [value]
    return [parsed_if_like(item, r"\{") for item in items]


def _without_nulls(value: Any) -> Any:
    """Return the value without the keys whose value is null, at every depth.

    Arrow gives every object the keys of all other objects, as nulls, and exported files keep them. JSON text in a cell
    has no such keys, so its nulls are real and do not come here.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _function(item: Any) -> dict[str, Any] | None:
    """Return the object with a `name` in a tool or a call, which may be under `function`.

    Return None if it has none.
    """
    function = item.get("function", item) if isinstance(item, dict) else None
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"].strip()
    return function if is_named else None


def _call(item: Any, key: str) -> ToolCall:
    """Read one tool call. Raise BadRow if it has no name, or if its arguments are not an object."""
    function = _function(item)
    if function is None:
        raise BadRow(f"a tool call in its {key} has no name. Write it as an object with a name and arguments.")
    name = text_of(function["name"], key).strip()
    others = function.keys() - {"name", "id", "type", "index"}
    if others and others.isdisjoint(_ARGUMENTS):
        raise BadRow(f"its call of {name} has {', '.join(sorted(others))[:200]}. Put them in an object of arguments.")
    arguments: Any = next((function[field] for field in _ARGUMENTS if not is_empty(function.get(field))), {})
    if isinstance(arguments, str):
        arguments = parsed(arguments, f"call of {name} has arguments whose text")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of its call of {name} must be a JSON object, with a key for each.")
    return ToolCall(name, text_of(arguments, key), str(item.get("id") or ""))


def _untagged(text: str) -> list[Part]:
    """Split a text into the words outside its <tool_call> tags and the calls inside them."""
    calls = [call for written in _TAGGED_CALL.findall(text) for call in read_calls(written, "<tool_call>")]
    return [Text(_TAGGED_CALL.sub("", text).strip()), *calls]


def in_order(turns: list[Turn]) -> list[Turn]:
    """Arrange calls and results as chat templates expect them.

    Calls join the assistant turn that they follow, and results stand in the order of their calls.
    """
    joined: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            joined += _sorted_results(list(group), joined[-1] if joined else None)
            continue
        for turn in group:
            if turn.calls and joined and joined[-1].role == "assistant":
                turn = _as_one(joined.pop(), turn)
            joined.append(turn)
    return joined


def _as_one(first: Turn, second: Turn) -> Turn:
    """Merge an assistant turn with the turn of calls that follows it."""
    if first.trained != second.trained and not first.calls:
        raise BadRow("a call and the answer before it are one turn, and only one of them is marked to be trained.")
    if first.reasoning and second.reasoning:
        raise BadRow("a call and the answer before it are one turn, and both have reasoning. Keep one.")
    return Turn("assistant", (*first.parts, *second.parts), first.trained and second.trained)


def _sorted_results(results: list[Turn], asking: Turn | None) -> list[Turn]:
    """Sort tool results into the order of the calls in `asking`, if all calls and results have ids."""
    if asking is None or asking.role != "assistant":
        raise BadRow("a turn with the role 'tool' must follow the answer that calls the tool.")
    called, answered = [call.id for call in asking.calls], [result.call_id for result in results]
    if not (called and all(called) and all(answered)):
        return results
    if sorted(called) != sorted(answered):
        listed = f"{', '.join(called)[:200]}, and its results are for {', '.join(answered)[:200]}"
        raise BadRow(f"its calls have the ids {listed}. Give one result for each call.")
    return sorted(results, key=lambda result: called.index(result.call_id))


def take_tools(cells: Cells) -> str | None:
    """Return the record's tools as JSON text, or else those of --tools. An empty list means no tools."""
    name = next((name for name in _TOOL_KEYS if name in cells.unread()), None)
    if name:
        return read_tools(cells.take(name), name)
    return None if cells.filled(_TOOL_KEYS) else read_tools(cells.settings.tools, "--tools")


def with_tools(row: Row, tools: str | None, settings: DataSettings) -> Row:
    """Add the tools to a row. Raise BadRow if a trained turn calls a tool that is not among them.

    A rejected answer is not checked, since calling a tool that does not exist may be its fault.
    """
    row = row.with_tools(tools)
    if not uses_tools(row.turns):
        return row
    row = replace(row, turns=tuple(untagged for turn in row.turns for untagged in _without_tags(turn)))
    listed = row.tools.listed if row.tools else []
    offered = {tool["function"]["name"]: tool["function"].get("parameters") for tool in listed}
    checked = row.prompt if REJECTED.fullmatch(plain_name(settings.answer_column or "")) else row.turns
    for call in (call for turn in checked if turn.trained for call in turn.calls):
        if offered and call.name not in offered:
            raise BadRow(f"it calls {call.name!r}, which is not among its tools. Add the tool, or fix the name.")
    if settings.reading_version < 2:
        return row
    completed = (replace(turn, parts=tuple(_completed(part, offered) for part in turn.parts)) for turn in checked)
    return replace(row, turns=(*completed, *row.turns[len(checked) :]))


def _completed(part: Part, schemas: dict[str, Any]) -> Part:
    """Return the part with a null for each missing argument that its tool requires and allows to be null.

    Reading removes all nulls, because Arrow adds them for missing keys. A required argument's null was a real value.
    """
    if not isinstance(part, ToolCall):
        return part
    given, schema = json.loads(part.arguments), schemas.get(part.name)
    arguments = with_required_nulls(given, schema, schema)
    return part if arguments == given else replace(part, arguments=text_of(arguments, "arguments"))


def read_tools(value: Any, key: str) -> str | None:
    """Return tools as JSON text in OpenAI's form, which chat templates expect. Return None if there are none."""
    if is_empty(value):
        return None
    tools = []
    is_prose = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
    for item in [value] if is_prose else _objects(value, key):
        function = _function(item)
        if function is None:
            raise refusal(f"each of its {key} must be an object with a name and parameters", key)
        definition = {"parameters" if name == "input_schema" else name: field for name, field in function.items()}
        if "parameters" in definition:
            definition["parameters"] = parsed_if_like(definition["parameters"], r"\{")
        definition.pop("type", None)
        tools.append({"type": "function", "function": definition})
    return text_of(tools, key) if tools else None


def _without_tags(turn: Turn) -> list[Turn]:
    """Replace <tool_call> and <tool_response> tags in a turn's text by real calls and results.

    Hermes data has the tags of its own chat template in the text, and this model's template may use other tags.
    """
    if turn.role == "assistant" and _TAGGED_CALL.search(turn.text):
        others = (part for part in turn.parts if not isinstance(part, Text))
        return [replace(turn, parts=(*others, *_untagged(turn.text)))]
    is_wrapped = turn.role == "tool" and not turn.media and not _TAGGED_RESULT.sub("", turn.text).strip()
    results = _TAGGED_RESULT.findall(turn.text) if is_wrapped else []
    return [Turn.of("tool", result) for result in results] or [turn]

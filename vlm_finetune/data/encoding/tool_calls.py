"""Parses the tool calls in a generated answer.

Each model family has a syntax of its own. `syntax_of` finds a model's by parsing a call that its chat template wrote.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Generation, Row, ToolCall, Turn, split_reasoning, uses_tools
from vlm_finetune.data.tool_schemas import allowed_kinds, resolved
from vlm_finetune.utils.terminal import warn

Schemas = dict[str, Any]
"""For each tool's name, the JSON schemas of its parameters."""
Found = Iterator[tuple[Any, Any]]
"""The name and the arguments of each call that a parser has found."""

_GEMMA_WORDS = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s{}\[\],:<][^{}\[\],:<]*):|None', re.DOTALL)
_JSON_NAMES = {"true": True, "false": False, "null": None}
_MALFORMED = (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError)
_PROBE = ToolCall("look", '{"count": 2, "place": "Oslo"}')


@dataclass(frozen=True)
class Syntax:
    """Represents one way of writing tool calls: a pattern that finds them, and a function that parses a match."""

    pattern: str
    read: Callable[[re.Match[str], Schemas], Found]

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """Return the text without its calls, and the calls. A malformed call stays in the text."""
        calls: list[ToolCall] = []

        def take(match: re.Match[str]) -> str:
            with suppress(*_MALFORMED):
                found = list(self.read(match, schemas))
                if found and all(isinstance(name, str) and isinstance(given, dict) for name, given in found):
                    calls.extend([ToolCall(name, _json_text(given)) for name, given in found])
                    return ""
            return match[0]

        return re.sub(self.pattern, take, text, flags=re.DOTALL).strip(), calls


def _json_text(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _whole_object(match: re.Match[str], schemas: Schemas) -> Found:
    """Parse a call that is one JSON object with the name and the arguments."""
    call = json.loads(match["body"])
    yield call["name"], call["arguments" if "arguments" in call else "parameters"]


def _named_object(match: re.Match[str], schemas: Schemas) -> Found:
    """Parse a call whose name stands before a JSON object of arguments."""
    yield match["name"], json.loads(match["body"])


def _tagged_values(pair: str, match: re.Match[str], schemas: Schemas) -> Found:
    """Parse a call with each argument in its own tag. There 7 and "7" look alike, so the tool's schema decides."""
    if re.sub(pair, "", match["body"], flags=re.DOTALL).strip():
        return
    parameters = schemas.get(match["name"], {})
    pairs = re.findall(pair, match["body"], re.DOTALL)
    arguments = {key: text if _is_text(parameters.get(key), text) else _value(text) for key, text in pairs}
    yield match["name"], arguments


def _is_text(schema: Any, text: str) -> bool:
    """Return whether a parameter's schema says that this value is a string."""
    kinds = allowed_kinds(schema)
    return "string" in kinds and not ("null" in kinds and text in ("null", "None"))


def _value(text: str) -> Any:
    """Parse a JSON value or a Python literal. Any other text is returned as it is."""
    for read in (json.loads, ast.literal_eval):  # Jinja prints True and None as Python does
        with suppress(*_MALFORMED):
            return json.loads(json.dumps(read(text), allow_nan=False))
    return text


def _gemma_object(match: re.Match[str], schemas: Schemas) -> Found:
    """Parse a call of Gemma 4, whose keys have no quotes and whose strings stand between special tokens."""

    def as_json(word: re.Match[str]) -> str:
        return f"{json.dumps(word['key'])}:" if word["key"] else json.dumps(word["text"])

    yield match["name"], json.loads(_GEMMA_WORDS.sub(as_json, match["body"]))


class _JsonNames(ast.NodeTransformer):
    """Turns `true`, `false` and `null` in Python code into constants."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id])


def _python_calls(match: re.Match[str], schemas: Schemas) -> Found:
    """Parse calls that are written as Python code. The code is never run."""
    for line in ast.parse(match["body"].strip()).body:
        value: Any = getattr(line, "value", None)
        for call in getattr(value, "elts", [value]):
            if call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("an argument has no name")
            given = {word.arg: ast.literal_eval(_JsonNames().visit(word.value)) for word in call.keywords}
            yield ast.unparse(call.func), given


SYNTAXES = {
    "Qwen2.5, Qwen3, Hermes": Syntax(r"<tool_call>\s*(?P<body>\{.*?)</tool_call>", _whole_object),
    "Llama 3": Syntax(r"\A(?:<\|python_tag\|>)?(?P<body>\{.*\})\Z", _whole_object),
    "Qwen3.5, Nemotron": Syntax(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>(?P<body>.*?)</function>\s*</tool_call>",
        partial(_tagged_values, r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    ),
    "GLM": Syntax(
        r"<tool_call>(?P<name>[^<\s{]+)(?P<body>.*?)</tool_call>",
        partial(_tagged_values, r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "Gemma 4": Syntax(r"<\|tool_call>call:(?P<name>[^{]+)(?P<body>\{.*?)<tool_call\|>", _gemma_object),
    "Mistral": Syntax(r"\[TOOL_CALLS\](?P<name>[^\[]+)\[ARGS\](?P<body>.*?)(?=\[TOOL_CALLS\]|\Z)", _named_object),
    "gpt-oss": Syntax(r"to=functions\.(?P<name>[^<\s]+).*?<\|message\|>(?P<body>.*)", _named_object),
    "LFM2": Syntax(r"<\|tool_call_start\|>(?P<body>.*?)<\|tool_call_end\|>", _python_calls),
    "Olmo 3": Syntax(r"<function_calls>(?P<body>.*?)</function_calls>", _python_calls),
}


def with_calls(chat: ToolChatFormat, row: Row, generation: Generation) -> Generation:
    """Return the generation with its tool calls moved from `text` to `calls`.

    Calls are looked for only if the row has tools, and never inside reasoning.
    """
    if not uses_tools(row.turns):
        return generation
    text = chat.without_opening(split_reasoning(generation.text)[1])
    syntax = syntax_of(chat)
    if syntax is None:
        return replace(generation, text=text)
    text, calls = syntax.parse(text, schemas_of(row))
    return replace(generation, text=text, calls=tuple(calls))


@lru_cache(maxsize=4)
def syntax_of(chat: ToolChatFormat) -> Syntax | None:
    """Return the syntax in which this chat template writes calls. If it is unknown, warn and return None."""
    written = chat.written(Turn.of("assistant", _PROBE)).strip()
    for syntax in SYNTAXES.values():
        if syntax.parse(written, {}) == ("", [_PROBE]):
            return syntax
    warn(f"This model writes a tool call as {written!r}, which cannot be parsed. Calls stay text, and are not scored.")
    return None


def schemas_of(row: Row) -> Schemas:
    """Return the schemas of the parameters of each of the row's tools."""
    functions = [tool["function"] for tool in row.tools.listed] if row.tools else []
    described = {tool["name"]: tool["parameters"] for tool in functions if isinstance(tool.get("parameters"), dict)}
    properties = {name: root.get("properties", root) for name, root in described.items()}
    return {
        name: {key: resolved(schema, described[name]) for key, schema in own.items()}
        for name, own in properties.items()
        if isinstance(own, dict)
    }

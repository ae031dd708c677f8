"""Reads tool calls out of what a model wrote. Which syntax is its own is found by reading what its template writes."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from vlm_finetune.data.row import ToolCall

Schemas = dict[str, Any]
"""For each tool, the JSON schemas of its parameters."""
Found = Iterator[tuple[Any, Any]]
"""Names and arguments."""

_GEMMA_WORDS = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<key>[^\s{}\[\],:<][^{}\[\],:<]*):|None', re.DOTALL)
_JSON_NAMES = {"true": True, "false": False, "null": None}
_MALFORMED = (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Syntax:
    pattern: str
    read: Callable[[re.Match[str], Schemas], Found]

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The calls, and the text without them. One that is malformed stays in the text."""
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
    call = json.loads(match["body"])
    yield call["name"], call["arguments" if "arguments" in call else "parameters"]


def _named_object(match: re.Match[str], schemas: Schemas) -> Found:
    yield match["name"], json.loads(match["body"])


def _tagged_values(pair: str, match: re.Match[str], schemas: Schemas) -> Found:
    """These write 7 and "7" alike, so the tool's schema decides."""
    if re.sub(pair, "", match["body"], flags=re.DOTALL).strip():
        return
    own = schemas.get(match["name"], {})
    pairs = re.findall(pair, match["body"], re.DOTALL)
    yield match["name"], {key: text if _is_text(own.get(key), text) else _value(text) for key, text in pairs}


def _is_text(schema: Any, text: str) -> bool:
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    kinds = str([option.get("type") for option in options])
    return "'str" in kinds and not ("'null'" in kinds and text in ("null", "None"))


def _value(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):  # Jinja prints True and None as Python does
        with suppress(*_MALFORMED):
            return json.loads(json.dumps(read(text), allow_nan=False))
    return text


def _gemma_object(match: re.Match[str], schemas: Schemas) -> Found:
    def as_json(word: re.Match[str]) -> str:
        return f"{json.dumps(word['key'])}:" if word["key"] else json.dumps(word["text"])

    yield match["name"], json.loads(_GEMMA_WORDS.sub(as_json, match["body"]))


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id])


def _python_calls(match: re.Match[str], schemas: Schemas) -> Found:
    """They are parsed, and never run."""
    for line in ast.parse(match["body"].strip()).body:
        value: Any = getattr(line, "value", None)
        for call in getattr(value, "elts", [value]):
            if call.args or not all(each.arg for each in call.keywords):
                raise ValueError("an argument has no name")
            given = {each.arg: ast.literal_eval(_JsonNames().visit(each.value)) for each in call.keywords}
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

"""Checks values against annotations, and reads typed values from the command line."""

import ast
import collections.abc
import inspect
import re
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "none"}
_SEQUENCES = (list, tuple, set, collections.abc.Iterable, collections.abc.Sequence)


def conforms(value: Any, annotation: Any) -> bool:
    """Return whether `value` has the annotated type. An int counts as a float, and a bool counts as neither."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return True
    if origin in (Union, UnionType):
        return any(conforms(value, option) for option in arguments)
    if origin is Literal:
        return any(value == option and type(value) is type(option) for option in arguments)
    if origin in _SEQUENCES:
        if not isinstance(value, list | tuple):
            return False
        if origin is tuple and Ellipsis not in arguments:
            return len(value) == len(arguments) and all(map(conforms, value, arguments))
        return all(conforms(item, arguments[0]) for item in value)
    if annotation in (int, float):
        return isinstance(value, int | annotation) and not isinstance(value, bool)
    kind = origin or annotation
    return isinstance(value, kind) if inspect.isclass(kind) else True


def describe(annotation: Any) -> str:
    """Return the annotated type in words, such as "a whole number or none"."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(describe, arguments)))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in _SEQUENCES:
        return f"a list (each {describe(arguments[0])})"
    if origin is collections.abc.Callable:
        return "a function"
    return _NAMES.get(annotation) or f"a {getattr(origin or annotation, '__name__', annotation)}"


def parse(text: str, annotation: Any) -> Any:
    """Read command-line text as the annotated type: as a literal, as the text itself, or as a comma-separated list.

    The first of these readings that has the type is returned. If none has, the first is, for validation to refuse.
    """
    literal: list[Any] = []
    if text.strip().lower() in _WORDS:
        literal.append(_WORDS[text.strip().lower()])
    with suppress(ValueError, SyntaxError, TypeError):
        literal.append(ast.literal_eval(text.strip()))
    items = [item.strip(" '\"") for item in re.sub(r"^\[(.*)\]$", r"\1", text.strip()).split(",")]
    is_list = any(isinstance(value, list | tuple) for value in literal)
    readings = [*literal, text] if is_list else [*literal, text, items]
    return next((reading for reading in readings if conforms(reading, annotation)), readings[0])

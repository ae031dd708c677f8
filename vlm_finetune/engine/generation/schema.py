"""Implements constrained decoding, which makes answers fit a JSON schema, with the llguidance library."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlm_finetune.utils.errors import RunError, UserError, first_line
from vlm_finetune.utils.imports import require

_KEYWORDS = {
    "type",
    "properties",
    "items",
    "prefixItems",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "pattern",
}
# This allows any indentation that a model was trained on. Without a limit, an untrained model may write only spaces.
_LAYOUT = {"x-guidance": {"whitespace_pattern": r"[ \t\r\n]{1,32}"}}
# Many templates leave the space before an answer to the model, so its first token may start with a space.
_GRAMMAR = "start: /[ \\n]{1,2}/? answer\nanswer: %json "


class SchemaDeadEnd(RunError):
    """Raised when the answer so far cannot be continued in a way that fits its JSON schema."""


def load_schema(source: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the JSON schema in a file or a dict. Raise `UserError` if decoding cannot follow it."""
    if isinstance(source, Mapping):
        schema = dict(source)
        grammar_of(schema)
        return schema
    name = f"--json-schema {source}"
    try:
        schema = json.loads(Path(source).expanduser().read_bytes())
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not JSON: {error}.") from error
    grammar_of(schema, name)
    return schema


def grammar_of(schema: Any, name: str = "The JSON schema") -> str:
    """Compile a JSON schema to an llguidance grammar. If that fails, raise a `UserError` that calls it `name`."""
    matcher = _library().LLMatcher
    if not isinstance(schema, dict):
        raise UserError(f'{name} must be an object, such as {{"type": "object", "properties": ...}}.')
    # An example of an answer, or a wrapper around a schema, is itself a valid schema that allows anything.
    if schema and not schema.keys() & _KEYWORDS:
        raise UserError(f'{name} has no keyword such as "type" at its top, only: {", ".join(map(str, schema))[:200]}.')
    try:
        grammar: str = matcher.grammar_from_lark(_GRAMMAR + json.dumps(_LAYOUT | schema, allow_nan=False))
        problem = matcher.validate_grammar(grammar)
    except (ValueError, TypeError, RecursionError) as error:
        problem = str(error)
    if problem:
        cause = problem.strip().splitlines()[0].rpartition("failed to compile JSON schema: ")[2]
        raise UserError(f"{name} cannot guide an answer: {cause}")
    return grammar


def guidance_tokenizer(tokenizer: Any, ends: Sequence[int]) -> Any:
    """Convert a Hugging Face tokenizer to llguidance's form. This takes about a second, so keep the result."""
    try:
        return require("llguidance.hf", "schema", "A JSON schema").from_tokenizer(tokenizer, eos_token=ends[0])
    except ValueError as error:
        raise UserError(f"A JSON schema cannot guide this model's tokenizer: {first_line(error)}") from error


class Constraint:
    """Follows one answer through its JSON schema, and knows which tokens may come next."""

    def __init__(self, schema: dict[str, Any], tokenizer: Any, ends: Sequence[int]) -> None:
        self._matcher, self._ends = _library().LLMatcher(tokenizer, grammar_of(schema), log_level=0), list(ends)
        if self._matcher.is_error():
            raise UserError(f"The JSON schema cannot guide an answer: {self._problem}")

    def mask_logits(self, logits: Tensor) -> None:
        """Set `logits` [vocabulary] to -inf, in place, for each token that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        if self._matcher.is_error():
            raise SchemaDeadEnd(f"The answer cannot go on within its JSON schema: {self._problem}")
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        allowed[self._ends] = self._matcher.is_accepting()
        logits.masked_fill_(torch.from_numpy(~allowed).to(logits.device), -torch.inf)

    def add(self, token: int) -> None:
        """Record the token that was chosen."""
        self._matcher.consume_token(token)

    @property
    def _problem(self) -> str:
        return str(self._matcher.get_error().strip().partition("\n")[0])


def _library() -> ModuleType:
    return require("llguidance", "schema", "A JSON schema")

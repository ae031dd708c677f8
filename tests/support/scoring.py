"""Rows and answers that the tests spell out, so that scores are tested without a model."""

import json

from vlm_finetune.data.boxes import Frame
from vlm_finetune.data.row import Generation, Row, ToolCall, Tools, Turn
from vlm_finetune.metrics.score import score_answers

FRAME = Frame((999, 999), (999, 999), (999, 999), False)
TOOLS = Tools(json.dumps([{"type": "function", "function": {"name": "f"}}]))


def row_with(reference, *images, question="What is it?", **fields):
    """A reference is text, a list of accepted texts, a `ToolCall` or a tuple of them, or `Boxes`."""
    accepted = tuple(reference) if isinstance(reference, list) else ()
    parts = accepted[:1] or (reference if isinstance(reference, tuple) else (reference,))
    tools = [TOOLS] if isinstance(parts[0], ToolCall) else []
    turns = Turn.of("user", *images, question, *tools), Turn.of("assistant", *parts)
    return Row("rows.jsonl:1", turns, accepted, **fields)


def generated(answer, finished=True):
    """An answer is text, or a `ToolCall` or a tuple of them."""
    if isinstance(answer, str):
        return Generation([], answer, finished, calls=())
    return Generation([], "", finished, calls=answer if isinstance(answer, tuple) else (answer,))


def scores_for(answers, references):
    return score_answers(list(map(row_with, references)), dict(enumerate(map(generated, answers))))

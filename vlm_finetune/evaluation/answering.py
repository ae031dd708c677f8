"""Answers any rows, in as few calls to generation as the model allows."""

from collections.abc import Sequence

import torch

from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.data.conversation import Row
from vlm_finetune.data.encoding import RowEncoder
from vlm_finetune.errors import RunError, first_line
from vlm_finetune.evaluation.generation import Answer, generate
from vlm_finetune.fast.network import Network

SPARE_TOKENS = 16
OPEN_LIMIT = 512
"""For answers that have no reference to go by."""


def answer_limit(encoder: RowEncoder, rows: Sequence[Row], settings: EvaluationSettings) -> int:
    """An answer much longer than every reference is wrong already, and a base model may go on for pages."""
    if settings.max_new_tokens:
        return settings.max_new_tokens
    references = encoder.spec.tokenizer([row.answer or "" for row in rows], add_special_tokens=False, verbose=False)
    return max(map(len, references["input_ids"])) * 5 // 4 + SPARE_TOKENS


def generation_calls(encoder: RowEncoder, rows: Sequence[Row], limit: int) -> list[tuple[list[int], int]]:
    """The places of the rows that can be generated together, each time with their limit.

    A prompt near the end of the model's context has a lower limit, which must not cut its neighbours' answers.
    """
    spec, calls = encoder.spec, dict[int, list[int]]()
    for place, row in enumerate(rows):
        own = limit
        if spec.context_length:
            taken = 1 if spec.kind == "seq2seq" else len(encoder.encode_prompt(row))
            own = max(min(limit, spec.context_length - taken), 1)
        calls.setdefault(own, []).append(place)
    return [(places, own) for own, places in calls.items()]


def answer_rows(network: Network, rows: Sequence[Row], limit: int) -> list[Answer]:
    """One batch, each answer as it would be alone."""
    answers: dict[int, Answer] = {}
    for places, own_limit in generation_calls(network.encoder, rows, limit):
        try:
            found = generate(network, [rows[place] for place in places], own_limit)
        except torch.OutOfMemoryError as error:
            raise RunError(f"Out of memory: {first_line(error)}\nTry a --batch-size below {len(places)}.") from error
        answers.update(zip(places, found, strict=True))
    return [answers[place] for place in range(len(rows))]

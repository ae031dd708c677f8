"""Encodes rows that have several answers to one prompt: preference pairs, and prompts whose answers are generated."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.truncation import Fitted, encode_enough, fit, require_answer
from vlm_finetune.data.row import BadRow, Row


class Fork(NamedTuple):
    """Says where the sequences of such a row begin to differ."""

    shared: int = 0
    """The number of tokens that all of the row's sequences begin with."""
    rejected_tokens: int = 0
    """The length of a pair's rejected sequence."""


UNFORKED = Fork()


def fit_pair(row: Row, encoder: RowEncoder, limit: int | None, truncate: bool) -> tuple[Fitted, Fork]:
    """Fit both sides of a preference pair into the token limit. Raise `BadRow` if they are the same."""
    assert row.rejected
    require_answer(row.rejected.turns)
    chosen, rejected = (fit(side, encoder, limit, truncate) for side in (row, row.rejected))
    one, other, is_truncated = chosen.encoded, rejected.encoded, chosen.is_truncated or rejected.is_truncated
    length = min(len(one), len(other))
    differing = [*np.flatnonzero(one.input_ids[:length] != other.input_ids[:length])[:1].tolist(), length]
    images = zip(one.images, other.images, one.image_spans, strict=False)  # documents may differ in pages
    shared = min(differing + [span[0] for first, second, span in images if first.digest != second.digest])
    if shared == len(one) == len(other):
        cut = " as far as --max-length keeps them" if is_truncated else ""
        raise BadRow(f"its chosen and its rejected answer are the same{cut}, so there is nothing to prefer.")
    return Fitted(row, replace(chosen.row, rejected=rejected.row), one, is_truncated), Fork(shared, len(other))


def fit_prompt(row: Row, encoder: RowEncoder, limit: int | None, truncate: bool) -> tuple[Fitted, Fork]:
    """Encode a row whose answers will be generated. Raise `BadRow` if its prompt leaves no room for an answer.

    A prompt is never cut. If the row has an answer, that is only a reference for scores.
    """
    asked = replace(row, turns=row.prompt)
    part, prompt = encode_enough(asked, encoder.encode_prompt, limit, encoder.spec.is_seq2seq)
    if limit and len(prompt) >= limit:
        raise BadRow(
            f"its prompt has {'' if part is asked else 'more than '}{len(prompt)} tokens, which leaves an answer no "
            f"room in the limit of {limit}. Raise --max-length or lower --max-image-tokens."
        )
    if row.answer is None:
        return Fitted(row, row, prompt, False), Fork(len(prompt))
    require_answer(row.turns[-1:])
    return fit(row, encoder, limit, truncate), Fork(len(prompt))


def continued(prompt: EncodedRow, answer: Sequence[int], encoder: RowEncoder) -> EncodedRow:
    """Return the prompt followed by a generated answer, with loss on the answer.

    It takes the generated tokens themselves, because their text might be tokenized in another way.
    """
    added = np.array([*encoder.answer_start, *answer], dtype=np.int64)
    input_ids = np.concatenate([prompt.input_ids, added])
    supervised = np.arange(len(input_ids)) >= len(input_ids) - len(answer)
    return replace(prompt, input_ids=input_ids, supervised=supervised, drawn=len(added))

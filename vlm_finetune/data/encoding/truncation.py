"""Checks that a row has an answer to train on, and fits the row into the token limit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.seq2seq import middle_of
from vlm_finetune.data.row import BadRow, Part, Reasoning, Row, Text, ToolCall, Tools, Turn, VideoFile

_TURN_SIZE = 32  # sizes are in characters, and a turn's header costs tokens too
_LEAST_SIZE = 100_000
_STUB_SIZE = 16
_MARGIN_TOKENS = 256  # near a cut, tokens may differ from those of the whole row


class Fitted(NamedTuple):
    """Represents a row together with as many of its tokens as fit the limit."""

    whole: Row
    row: Row
    """The part of `whole` that is needed to make the same tokens again."""
    encoded: EncodedRow
    is_truncated: bool


def require_answer(turns: tuple[Turn, ...]) -> None:
    """Raise `BadRow` unless the turns have a trained answer, and no trained answer is empty."""
    answers = [turn for turn in turns if _is_trained_answer(turn)]
    if not answers and any(turn.role == "assistant" for turn in turns):
        raise BadRow("none of its answers is marked to be trained.")
    if not answers or not all(turn.calls or turn.text.strip() for turn in answers):
        raise BadRow("it has no answer, which training and evaluate need. To get answers for such rows, use predict.")


def fit(row: Row, encoder: RowEncoder, limit: int | None, truncate: bool) -> Fitted:
    """Encode a row within the token limit. A longer row is cut if `truncate` is set, and is a `BadRow` otherwise.

    An image is never cut. If one does not fit, the row ends at the last answer before it.
    """
    encode = partial(encode_enough, encode=encoder.encode, limit=limit, is_seq2seq=encoder.spec.is_seq2seq)
    part, encoded = encode(row)
    if not limit or len(encoded) <= limit:
        return Fitted(row, row, encoded, False)
    fix = "Raise --max-length or lower --max-image-tokens"
    if any(isinstance(image, VideoFile) for image in row.images):
        fix += " or --video-frames"
    over = f"it has {'' if part is row else 'more than '}{len(encoded)} tokens, over the limit of {limit}"
    if not truncate:
        raise BadRow(f"{over}. {fix}, or pass --truncate.")
    no_answer_left = BadRow(f"{over}, and cut there it would keep none of its answer. {fix}.")
    while True:
        fitting_images = sum(end <= limit for _, end in encoded.image_spans)
        if fitting_images >= len(encoder.as_shown(row).images):
            break
        shorter = _before_image(row, fitting_images, encoder)
        if shorter is None:
            raise no_answer_left
        row = shorter
        part, encoded = encode(row)
    head = encoded.head(limit)
    if not head.supervised.any():
        raise no_answer_left
    return Fitted(row, part, head, True)


def _before_image(row: Row, number: int, encoder: RowEncoder) -> Row | None:
    """Return the row up to the last trained answer before the image with this number, or None if there is none."""
    images, end = 0, 0
    for turn_count, turn in enumerate(encoder.as_shown(row).turns, 1):
        images += len(turn.media)
        if images <= number and _is_trained_answer(turn):
            end = turn_count
    return replace(row, turns=row.turns[:end]) if end else None


def _is_trained_answer(turn: Turn) -> bool:
    return turn.role in ("assistant", "document") and turn.trained


def encode_enough(
    row: Row, encode: Callable[[Row], EncodedRow], limit: int | None, is_seq2seq: bool
) -> tuple[Row, EncodedRow]:
    """Return the row and its tokens, without tokenizing all of a row that is far over the limit.

    For such a row, it returns a part that is also over the limit, and that gives the same tokens when it is cut.
    """
    size = max(4 * (limit or 0), _LEAST_SIZE)
    while limit and sum(_TURN_SIZE + sum(map(_size, turn.parts)) for turn in row.turns) > 2 * size:
        part = _middle(row, size) if is_seq2seq and row.turns[0].role == "document" else _start(row, size)
        encoded = encode(part)
        halves = encoded.source_length, len(encoded) - encoded.source_length
        if (min(halves) if is_seq2seq and encoded.is_document else len(encoded)) > limit + _MARGIN_TOKENS:
            return part, encoded
        size *= 2
    return row, encode(row)


def _start(row: Row, size: int) -> Row:
    """Return about the first `size` characters of a row.

    Stubs of the next two turns remain, because templates render the last answer differently from earlier ones.
    """
    turns: list[Turn] = []
    while size > 0:
        turn, parts, size = row.turns[len(turns)], [], size - _TURN_SIZE
        for part in turn.parts:
            if size > 0 or isinstance(part, Text | Reasoning | ToolCall | Tools):
                parts.append(_clipped(part, max(size, _STUB_SIZE)))
            size -= _size(part)
        turns.append(replace(turn, parts=tuple(parts)))
    return Row(row.location, (*turns, *map(_stub, row.turns[len(turns) : len(turns) + 2])))


def _stub(turn: Turn) -> Turn:
    """Return a very short turn with the same role, calls and tools."""
    tools = (part for part in turn.parts if isinstance(part, Tools))
    return Turn.of(turn.role, *(turn.calls or ["a"]), *tools, trained=turn.trained)


def _middle(row: Row, size: int) -> Row:
    """Return about `size` characters around the middle of a document, where a seq2seq model splits it."""
    text = row.turns[0].text.strip()
    cut = middle_of(text)
    reach = min(size // 2, cut, len(text) - cut)
    middle = f"a{text[cut - reach : cut + reach]}a"  # the letters keep white space at the ends from being stripped
    return Row(row.location, (Turn.of("document", middle),))


def _size(part: Part) -> int:
    return len(part.text) if isinstance(part, Text | Reasoning) else _TURN_SIZE


def _clipped(part: Part, size: int) -> Part:
    return replace(part, text=part.text[:size]) if isinstance(part, Text | Reasoning) else part

"""Whether a row can be trained, and how much of it fits the token limit."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.long_rows import encode_enough
from vlm_finetune.data.row import BadRow, Row, Turn, VideoFile

_MEND = "Raise --max-length or lower --max-image-tokens"


class Fitted(NamedTuple):
    whole: Row
    row: Row
    """As much of it as is needed to encode it again."""
    encoded: EncodedRow
    is_truncated: bool


def require_answer(turns: tuple[Turn, ...]) -> None:
    answers = [turn for turn in turns if _is_taught(turn)]
    if not answers and any(turn.role == "assistant" for turn in turns):
        raise BadRow("none of its answers is marked to be trained.")
    if not answers or not all(turn.calls or turn.text.strip() for turn in answers):
        raise BadRow("it has no answer, which training and evaluate need. To get answers for such rows, use predict.")


def fit(row: Row, encoder: RowEncoder, limit: int | None, truncate: bool) -> Fitted:
    """An image that does not fit whole goes with its turn."""
    encode = partial(encode_enough, encode=encoder.encode, limit=limit, is_seq2seq=encoder.spec.is_seq2seq)
    part, encoded = encode(row)
    if not limit or len(encoded) <= limit:
        return Fitted(row, row, encoded, False)
    mend = _MEND + " or --video-frames" * any(isinstance(image, VideoFile) for image in row.images)
    over = f"it has {'' if part is row else 'more than '}{len(encoded)} tokens, over the limit of {limit}"
    if not truncate:
        raise BadRow(f"{over}. {mend}, or pass --truncate.")
    while (fitting := sum(end <= limit for _, end in encoded.image_spans)) < len(encoder.as_shown(row).images):
        if (shorter := _before_image(row, fitting, encoder)) is None:
            break
        row, (part, encoded) = shorter, encode(shorter)
    else:
        if (head := encoded.head(limit)).supervised.any():
            return Fitted(row, part, head, True)
    raise BadRow(f"{over}, and cut there it would keep none of its answer. {mend}.")


def _before_image(row: Row, number: int, encoder: RowEncoder) -> Row | None:
    """The row up to the last trained answer before this image, if there is one."""
    images, end = 0, 0
    for place, turn in enumerate(encoder.as_shown(row).turns, 1):
        images += len(turn.media)
        if images <= number and _is_taught(turn):
            end = place
    return replace(row, turns=row.turns[:end]) if end else None


def _is_taught(turn: Turn) -> bool:
    return turn.role in ("assistant", "document") and turn.trained

"""What a row asks, and which answers to it are right."""

from collections.abc import Iterable
from dataclasses import replace

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.replies import Reply


def scorable(rows: Iterable[Row]) -> dict[int, Row]:
    """By place, each row up to its last trained call, or else answer. One that is not trained may be wrong."""
    found = {}
    for place, row in enumerate(rows):
        if ends := [end for end, turn in enumerate(row.turns, 1) if turn.role == "assistant" and turn.trained]:
            ends = [end for end in ends if row.turns[end - 1].calls] or ends
            is_whole = ends[-1] == len(row.turns)
            found[place] = row if is_whole else replace(row, turns=row.turns[: ends[-1]], accepted=(), rejected=None)
    return found


def references_of(row: Row) -> list[Reply]:
    """Return the distinct right answers to a row from `scorable`, the trained one first. A prompt alone has none."""
    if row.answer is None:
        return []
    return list(dict.fromkeys([Reply.of(row.answer, row.turns[-1].calls), *map(Reply.of, row.accepted)]))


def right_answers(row: Row) -> list[str]:
    """Return `references_of` as the text that reports show."""
    return [reference.shown for reference in references_of(row)]

"""What a row asks, and which answers to it are right."""

from collections.abc import Iterable

from vlm_finetune.data.row import Row


def scorable(rows: Iterable[Row]) -> dict[int, Row]:
    """By place, each row up to its last trained answer. An answer that is not trained may be wrong on purpose."""
    found = {}
    for place, row in enumerate(rows):
        if ends := [end for end, turn in enumerate(row.turns, 1) if turn.role == "assistant" and turn.trained]:
            found[place] = row if ends[-1] == len(row.turns) else Row(row.location, row.turns[: ends[-1]])
    return found


def right_answers(row: Row) -> list[str]:
    """Of a row from `scorable`: the one that is trained first, and none twice."""
    return list(dict.fromkeys([row.turns[-1].text, *row.accepted]))

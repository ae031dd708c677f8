"""Swaps the images among the rows, which shows how much of a score depends on them.

Where rows differ only in their images, the model has already answered each swapped row, so nothing is generated.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from vlm_finetune.data.row import Generation, MediaFile, Part, Row, Text
from vlm_finetune.data.sampler import random_state

AnswerRows = Callable[[list[Row]], list[Generation]]
"""A function that has the tuned model answer some rows."""


def swapped_answers(
    rows: Mapping[int, Row], answers: Mapping[int, Generation], answer_rows: AnswerRows
) -> dict[int, Generation]:
    """Return the model's answer to each row when it is shown other rows' images, by position.

    A row that has no image, or for which no other image can be found, is left out. The swap is random, and the same in
    every call. `answers` are the model's answers to the rows as they are.
    """
    rows = {position: row for position, row in rows.items() if row.images}
    same_prompt = defaultdict[Hashable, dict[int, Row]](dict)
    for position, row in rows.items():
        same_prompt[_prompt_without_images(row)][position] = row
    partners = {position: partner for group in same_prompt.values() for position, partner in _partners(group).items()}
    changed = _with_other_images(rows, rows.keys() - partners.keys())
    generated = answer_rows(list(changed.values())) if changed else []
    reused = {position: answers[partner] for position, partner in partners.items()}
    return reused | dict(zip(changed, generated, strict=True))


def _prompt_without_images(row: Row) -> tuple[object, ...]:
    """Return a key that is equal for rows whose prompts differ only in which images, or which videos, they show."""
    parts = ((turn.role, part) for turn in row.prompt for part in _plain(turn.parts))
    return tuple((role, type(part) if isinstance(part, MediaFile) else part) for role, part in parts)


def _plain(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Return the parts with boxes as plain text, so that they are not written anew for another image."""
    return tuple(Text(part.text) if isinstance(part, Text) else part for part in parts)


def _partners(rows: Mapping[int, Row]) -> dict[int, int]:
    """Return for each row the position of a row with other images, where there is one.

    The two may share only an image that all these rows show, such as a reference picture.
    """
    digests = {position: frozenset(image.digest for image in row.images) for position, row in rows.items()}
    in_all = frozenset.intersection(*digests.values())
    position_of = {shown - in_all: position for position, shown in digests.items() if shown != in_all}
    circle = _Circle(sorted(position_of, key=sorted))
    found = {position: circle.after(shown - in_all, shown - in_all) for position, shown in digests.items()}
    return {position: position_of[other] for position, other in found.items() if other}


def _with_other_images(rows: Mapping[int, Row], positions: Collection[int]) -> dict[int, Row]:
    """Return the rows at these positions, each with images that it does not have. A video is replaced by a video."""
    files = {image.digest: image for row in rows.values() for image in row.images}
    circles = {
        kind: _Circle([frozenset([digest]) for digest in sorted(files) if type(files[digest]) is kind])
        for kind in set(map(type, files.values()))
    }

    def changed(row: Row) -> Row | None:
        own, others = frozenset(image.digest for image in row.images), {}
        for image in row.images:
            other = circles[type(image)].after(frozenset([image.digest]), own)
            if other is None:
                return None
            others[image.digest] = files[min(other)]
        plain = replace(row, turns=tuple(replace(turn, parts=_plain(turn.parts)) for turn in row.turns), rejected=None)
        return plain.with_images(lambda image: others[image.digest])

    return {position: row for position in sorted(positions) if (row := changed(rows[position]))}


class _Circle:
    """Puts sets of images in a random circle. Giving each the next one is a permutation that leaves none in place."""

    def __init__(self, members: Sequence[frozenset[str]]) -> None:
        self._members = [members[number] for number in random_state(0).permutation(len(members))]
        self._number_of = {member: number for number, member in enumerate(self._members)}

    def after(self, member: frozenset[str], avoided: frozenset[str]) -> frozenset[str] | None:
        """Return the next set after `member` that has none of the `avoided` digests, or None if there is none."""
        if member not in self._number_of:
            return None
        size, start = len(self._members), self._number_of[member]
        following = (self._members[(start + step) % size] for step in range(1, size))
        return next((other for other in following if other.isdisjoint(avoided)), None)

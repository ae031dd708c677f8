"""Gives each image of a row its place in the text."""

import re
from dataclasses import dataclass, replace

from vlm_finetune.data.conversation import IMAGE, BadRow, Conversation, Role, Turn
from vlm_finetune.terminal import counted

_TAG = r"<image>|<IMG_CONTEXT>|<img>([^<>\n]+)</img>"
# The line break that parts a tag from the text belongs to the tag: chat templates lay images out themselves.
_TAGS = re.compile(rf"(?:{_TAG})\n?|\n(?=(?:<image>|<IMG_CONTEXT>)\s*$)")


@dataclass(frozen=True)
class Place:
    """Of an image: its own, the one with this number in the image column, or else that column's next."""

    image: str | bytes | None = None
    number: int | None = None


@dataclass(frozen=True)
class Draft:
    """A turn whose text may still hold tags."""

    role: Role
    parts: tuple[str | Place, ...]
    trained: bool = True

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def place_images(drafts: list[Draft], column: list[str | bytes], after_text: bool = False) -> Conversation:
    drafts = [_without_tags(draft) for draft in drafts]
    places = [part for draft in drafts for part in draft.parts if isinstance(part, Place)]
    if column and not places:
        first = next((number for number, draft in enumerate(drafts) if draft.role == "user"), None)
        if first is None:
            raise BadRow("it has an image, and no user turn to show it in.")
        places, parts = [Place()] * len(column), drafts[first].parts
        drafts[first] = replace(drafts[first], parts=(*parts, *places) if after_text else (*places, *parts))
    turns = (
        Turn(draft.role, tuple(IMAGE if isinstance(part, Place) else part for part in draft.parts), draft.trained)
        for draft in drafts
    )
    return Conversation(tuple(turns), tuple(_fill(places, column)))


def _without_tags(draft: Draft) -> Draft:
    if draft.role == "document" or not any(isinstance(part, str) and _TAGS.search(part) for part in draft.parts):
        return draft
    if draft.role == "assistant":
        if tag := re.search(_TAG, draft.text):
            raise BadRow(f"an answer holds the image tag {tag[0][:80]}. Images belong in user turns.")
        return draft
    own = sum(isinstance(part, Place) for part in draft.parts)
    repeats_parts = own == len(re.findall(_TAG, draft.text))  # some tools write a tag for each image part as well
    parts: list[str | Place] = []
    for part in draft.parts:
        if isinstance(part, Place):
            parts.append(part)
            continue
        end = 0
        for tag in _TAGS.finditer(part):
            parts.append(part[end : tag.start()])
            end = tag.end()
            if tag[0] != "\n" and not repeats_parts:
                parts.append(Place(tag[1]))
        parts.append(part[end:])
    return replace(draft, parts=tuple(part for part in parts if part != ""))


def _fill(places: list[Place], column: list[str | bytes]) -> list[str | bytes]:
    own = [place.image for place in places if place.image is not None]
    if len(own) == len(places) and len(column) in (0, len(own)):
        return own  # a column beside them repeats them
    numbers = [
        turn if place.number is None else place.number
        for turn, place in enumerate(place for place in places if place.image is None)
    ]
    if set(numbers) != set(range(len(column))):
        raise BadRow(
            f"it has {counted(len(column), 'image')}, and its text has {counted(len(set(numbers)), 'image tag')}"
            + (". Write one for each image." if len(set(numbers)) != len(column) else " with other index numbers.")
        )
    remaining = iter(numbers)
    return [column[next(remaining)] if place.image is None else place.image for place in places]

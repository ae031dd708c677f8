"""Puts each image of a row at its position in the text, and reads which pages of its documents the row means."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.unsupported_keys import refusal
from vlm_finetune.data.layouts.values import is_empty, parsed_if_like
from vlm_finetune.data.media.images import is_image_name, may_have_pages
from vlm_finetune.data.row import BadRow, ImageReference, MediaReference, Part, Row, Text, Turn
from vlm_finetune.utils.terminal import counted

_BARE = r"<image>|<IMG_CONTEXT>|<image_placeholder>|(?:<Img>)?<ImageHere>(?:</Img>)?"
_TAG = rf"{_BARE}|<img>(?P<source>[^<>\n]+)</img>"
_NUMBERED = r"<\|?(?i:image|img)[ _-]?(?P<number>\d{1,4})\|?>"
# The line break between a tag and the text is removed with the tag, because chat templates lay images out themselves.
TAGS = re.compile(rf"(?:{_TAG})\n?|\n(?=(?:{_BARE})\s*$)")
_NUMBERED_TAGS = re.compile(rf"{_NUMBERED}\n?|\n(?={_NUMBERED.replace('P<number>', ':')}\s*$)")
_PAGE = ("page", "page_number", "page_num", "page_no", "page_numbers", "page_range")
_INDEXES = ("page_index", "page_idx")


def place_images(turns: list[Turn], column: list[str | bytes], after_text: bool = False) -> Row:
    """Return a row in which the images of `column` replace the turns' image tags and empty image parts.

    If the turns have neither, the images go into the first user turn: before its text, or after it with `after_text`.
    """
    turns = [_without_tags(turn) for turn in turns]
    if not any(turn.media for turn in turns):  # beside other tags or parts, <image 1> only refers to an image
        turns = _without_numbered_tags(turns, len(column))
    if column and not any(turn.media for turn in turns):
        first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise BadRow("it has an image, and no user turn to show it in.")
        references, parts = [ImageReference()] * len(column), turns[first].parts
        turns[first] = replace(turns[first], parts=(*parts, *references) if after_text else (*references, *parts))
    row = Row("", tuple(turns))
    sources = iter(_fill(row.references, column))
    return row.resolved(lambda reference: replace(reference, source=next(sources), number=None))


def _without_tags(turn: Turn) -> Turn:
    """Replace each image tag in a turn's text by a reference. Raise BadRow if an answer has such a tag."""
    if turn.role == "document" or not any(isinstance(part, Text) and TAGS.search(part.text) for part in turn.parts):
        return turn
    if turn.role == "assistant":
        # OCR models describe a figure between <img> and </img>.
        for tag in (tag for tag in re.finditer(_TAG, turn.text) if not tag["source"] or is_image_name(tag["source"])):
            raise BadRow(f"an answer contains the image tag {tag[0][:80]}. Images belong in user turns.")
        return turn
    repeats_parts = len(turn.media) == len(re.findall(_TAG, turn.text))  # some tools write a tag for each part as well
    return _split(turn, TAGS, lambda tag: None if repeats_parts else ImageReference(tag["source"]))


def _without_numbered_tags(turns: list[Turn], count: int) -> list[Turn]:
    """Replace tags such as <image 1> by references. Raise BadRow unless they name all `count` images."""
    tags = [tag for turn in turns if turn.role == "user" for tag in re.finditer(_NUMBERED, turn.text)]
    if not tags:
        return turns
    numbers = {int(tag["number"]) for tag in tags}
    first = min(min(numbers), 1)
    if numbers != set(range(first, first + count)):
        written = ", ".join(dict.fromkeys(tag[0] for tag in tags))[:200]
        raise BadRow(f"it has {counted(count, 'image')}, and its text has {written}. Write one tag for each image.")

    def image(tag: re.Match[str]) -> ImageReference:
        return ImageReference(number=int(tag["number"]) - first)

    return [_split(turn, _NUMBERED_TAGS, image) if turn.role == "user" else turn for turn in turns]


def _split(turn: Turn, tags: re.Pattern[str], image: Callable[[re.Match[str]], ImageReference | None]) -> Turn:
    """Split a turn's text at each tag, and put there the reference that `image` returns for the tag, if any."""
    parts: list[str | Part] = []
    for part in turn.parts:
        if not isinstance(part, Text):
            parts.append(part)
            continue
        end = 0
        for tag in tags.finditer(part.text):
            parts.append(part.text[end : tag.start()])
            end = tag.end()
            reference = None if tag[0] == "\n" else image(tag)
            if reference:
                parts.append(reference)
        parts.append(part.text[end:])
    return Turn.of(turn.role, *(part for part in parts if part != ""), trained=turn.trained)


def _fill(references: list[MediaReference], column: list[str | bytes]) -> list[str | bytes]:
    """Return the source of each reference: its own, or else an image of the column. Raise BadRow if counts differ."""
    inline_sources = [reference.source for reference in references if reference.source is not None]
    if len(inline_sources) == len(references) and len(column) in (0, len(inline_sources)):
        return inline_sources  # an image column, if there is one, only repeats them
    numbers = [
        position if reference.number is None else reference.number
        for position, reference in enumerate(reference for reference in references if reference.source is None)
    ]
    if set(numbers) != set(range(len(column))):
        raise BadRow(
            f"it has {counted(len(column), 'image')}, and its text has {counted(len(set(numbers)), 'image tag')}"
            + (". Write one for each image." if len(set(numbers)) != len(column) else " with other index numbers.")
        )
    remaining = iter(numbers)
    return [column[next(remaining)] if reference.source is None else reference.source for reference in references]


def take_page(cells: Cells) -> Any:
    """Return the choice of pages in a record or a part, or None if it has none.

    A single number under `pages` is just as often a page count, so that key is then left unread.
    """
    several = cells.peek("pages")
    is_choice = isinstance(several, list) or (isinstance(several, str) and bool({*"[,-"} & {*several}))
    name = cells.filled(_PAGE) or ("pages" if is_choice else None)
    index = None if name else cells.filled(_INDEXES)
    if index:
        raise refusal(f"it has a {index}, which may count from 0 or from 1", index, "Give a page, counted from 1")
    return parsed_if_like(cells.take(name), r"\[")


def page_choice(value: Any) -> str | None:
    """Return a page number, a range or a list of pages as text such as `1,4-6`, or None if it is empty."""
    if isinstance(value, list):
        return ",".join(map(str, value)) or None
    return None if is_empty(value) else str(value)


def with_pages(row: Row, cells: Cells) -> Row:
    """Apply the record's page column to the row's documents.

    A list in that column gives the pages of the row's only document, or else one entry for each of the row's files.
    """
    references = row.references
    images = [reference for reference in references if isinstance(reference, ImageReference)]
    documents = [image for image in images if image.page is None and may_have_pages(image.source or "")]
    value = take_page(cells) if documents else None
    if value in (None, []):
        return row
    is_listed = isinstance(value, list) and len(references) > 1
    if is_listed and len(value) != len(references) and len(documents) > 1:
        raise BadRow(f"it has {len(references)} files, and {len(value)} in its list of pages. Give one for each file.")
    is_paired = is_listed and len(value) == len(references) and (len(documents) > 1 or None in value)
    choices = map(page_choice, value if is_paired else [value] * len(references))

    def paged(reference: MediaReference) -> Part:
        choice = next(choices)
        if not isinstance(reference, ImageReference):
            return reference
        return replace(reference, page=reference.page or choice)

    return row.resolved(paged)

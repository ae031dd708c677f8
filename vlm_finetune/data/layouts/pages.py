"""Reads which pages of its PDFs and TIFFs a row means."""

from dataclasses import replace
from typing import Any

from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.unsupported_keys import refusal
from vlm_finetune.data.layouts.values import is_empty, parsed_if_like
from vlm_finetune.data.media.images import may_have_pages
from vlm_finetune.data.row import BadRow, ImageReference, Row

_PAGE = ("page", "page_number", "page_num", "page_no", "page_numbers", "page_range")
_INDEXES = ("page_index", "page_idx")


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
    documents = [
        file
        for file in references
        if type(file) is ImageReference and file.page is None and may_have_pages(file.source or "")
    ]
    value = take_page(cells) if documents else None
    if value in (None, []):
        return row
    is_listed = isinstance(value, list) and len(references) > 1
    if is_listed and len(value) != len(references) and len(documents) > 1:
        raise BadRow(f"it has {len(references)} files, and {len(value)} in its list of pages. Give one for each file.")
    is_paired = is_listed and len(value) == len(references) and (len(documents) > 1 or None in value)
    choices = map(page_choice, value if is_paired else [value] * len(references))

    def paged(reference: ImageReference) -> ImageReference:
        choice = next(choices)
        return replace(reference, page=reference.page or choice)

    return row.resolved(paged)

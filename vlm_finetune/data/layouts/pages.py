"""Which pages of its PDFs and TIFFs a row means."""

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
    """Of a row or a part. One number under `pages` is as often a count, so it is left as an unread key."""
    several = cells.peek("pages")
    is_choice = isinstance(several, list) or (isinstance(several, str) and bool({*"[,-"} & {*several}))
    name = cells.filled(_PAGE) or ("pages" if is_choice else None)
    if name is None and (index := cells.filled(_INDEXES)):
        raise refusal(f"it has a {index}, which may count from 0 or from 1", index, "Give a page, counted from 1")
    return parsed_if_like(cells.take(name), r"\[")


def page_choice(value: Any) -> str | None:
    if isinstance(value, list):
        return ",".join(map(str, value)) or None
    return None if is_empty(value) else str(value)


def with_pages(row: Row, cells: Cells) -> Row:
    """A list holds the pages of a row's one document, or else an entry for each of its images."""
    references = row.references
    documents = [
        each
        for each in references
        if type(each) is ImageReference and each.page is None and may_have_pages(each.source or "")
    ]
    if not documents or (value := take_page(cells)) in (None, []):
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

"""Finds the images that a file stands for, without decoding: the file itself, or pages of a PDF or a TIFF."""

import re
from pathlib import Path

from vlm_finetune.data.media.images import (
    MAX_FILE_PAGES,
    identify,
    image_errors,
    may_have_pages,
    page_digest,
    read_file,
    tiff_contents,
)
from vlm_finetune.data.media.pdf import is_pdf, open_pdf
from vlm_finetune.data.row import BadRow, ImageFile
from vlm_finetune.utils.terminal import counted

_RANGE = re.compile(r"(\d{1,9})(?:\.0+)?(?:\s*[-\u2013]\s*(\d{1,9}))?")  # pandas writes 2.0 in a column with gaps
_FRAGMENT = re.compile(r"(?s)(.+)#page=([^#/]*)")


def without_fragment(source: str | bytes) -> tuple[str | bytes, str | None]:
    """Split `report.pdf#page=2` into the file and the choice of pages. The choice is None if there is none."""
    match = _FRAGMENT.fullmatch(source) if isinstance(source, str) and "#page=" in source else None
    return (match[1], match[2]) if match else (source, None)


def inspect_pages(path: Path, choice: str | None, limit: int) -> tuple[ImageFile, ...]:
    """Return an `ImageFile` for each chosen page of a document, or one for a plain image.

    Args:
        choice: The pages, such as `2` or `1,4-6`, or None for all. A plain image ignores it, since there it only
            says which page the image was made from.
        limit: The most pages that a row may take from the file.
    """
    with image_errors(path):
        content, digest = read_file(path)
        if is_pdf(content):
            with open_pdf(content, path) as document:
                pages = _chosen(choice, len(document), limit, path)
                sizes = [document.get_page_size(page - 1) for page in pages]
            return tuple(
                ImageFile(str(path), page_digest(digest, page), max(round(width), 1), max(round(height), 1), page, True)
                for page, (width, height) in zip(pages, sizes, strict=True)
            )
        sizes = [size for _, size in tiff_contents(content)[1]] if may_have_pages(content) else []
    if len(sizes) < 2:
        return (identify(path, content, digest),)
    pages = _chosen(choice, len(sizes), limit, path)
    chosen = ((page, *sizes[page - 1]) for page in pages)
    return tuple(ImageFile(str(path), page_digest(digest, page), width, height, page) for page, width, height in chosen)


def _chosen(choice: str | None, count: int, limit: int, path: Path) -> list[int]:
    """Return the page numbers, from 1, that `choice` selects among `count` pages. Raise BadRow if it is invalid."""
    if count > MAX_FILE_PAGES:
        raise BadRow(f"the file {path} is over the limit of {MAX_FILE_PAGES:,} pages. Divide it.")
    pages: list[int] = []
    for piece in (choice or f"1-{count}").split(","):
        match = _RANGE.fullmatch(piece.strip())
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not match or first > last:
            raise BadRow(f"its page is {piece.strip()[:40]!r}. Write a number, a list, or a range such as 2-4.")
        if first < 1 or last > count:
            wrong = last if first else 0
            raise BadRow(f"it asks for page {wrong}, and {path} has {counted(count, 'page')}, counted from 1.")
        pages += range(first, last + 1)
        if len(pages) > limit:
            advice = "Choose some with a page column or with #page=1-3 after the path, or raise --max-pages"
            raise BadRow(f"it takes more than {counted(limit, 'page')} of the {count:,} in {path}. {advice}.")
    return pages

"""Opens PDFs and renders their pages with PDFium."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from PIL import Image

from vlm_finetune.data.row import BadRow
from vlm_finetune.utils.imports import require

_MARK_WITHIN = 1024  # PDF viewers allow this many bytes before the header, and after the end mark
_ONE_THREAD = Lock()  # PDFium is not thread-safe, even across documents


def is_pdf(content: bytes) -> bool:
    return content[:_MARK_WITHIN].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


@contextmanager
def open_pdf(content: bytes, path: Path) -> Iterator[Any]:
    """Open a PDF as a PDFium document. Raise BadRow if it is damaged, cut short or encrypted."""
    pdfium = require("pypdfium2", "pdf", f"Reading the PDF {path}")
    damaged = BadRow(f"the PDF {path} is damaged or cut short. Download or save it again.")
    if b"%%EOF" not in content.rstrip(b"\0 \r\n")[-_MARK_WITHIN:]:  # PDFium would draw the lost pages blank
        raise damaged
    try:
        with _ONE_THREAD, closing(pdfium.PdfDocument(content)) as document:
            document.init_forms()  # before any page is loaded, or filled fields are drawn empty
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise BadRow(f"the PDF {path} is encrypted. Save a copy without its password.") from error
        raise damaged from error


def _require_fonts(page: Any, path: Path) -> None:
    """Raise BadRow if some visible text of a page has no height, which means that no font here has its letters."""
    from pypdfium2 import raw

    with closing(page.get_textpage()) as texts:
        if texts.get_text_range().isascii():  # PDFium has its own fonts for these
            return
        for text in page.get_objects([raw.FPDF_PAGEOBJ_TEXT], textpage=texts):
            _, bottom, _, top = text.get_bounds()
            is_visible = raw.FPDFTextObj_GetTextRenderMode(text) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
            if top == bottom and is_visible and any(map(str.isalnum, text.extract())):
                raise BadRow(
                    f"the PDF {path} does not embed its font {text.get_font().get_base_name()}, so that text would be "
                    "blank. Install a font for its script, such as fonts-noto-cjk, or save it with its fonts."
                )


def render_page(content: bytes, path: Path, page: int, size: tuple[int, int]) -> Image.Image:
    """Render a page, counted from 1, at this size: upright, on white, with its annotations and form fields."""
    with open_pdf(content, path) as document, closing(document[page - 1]) as loaded:
        _require_fonts(loaded, path)
        scale = max(pixels / points for pixels, points in zip(size, loaded.get_size(), strict=True))
        with closing(loaded.render(scale=scale)) as bitmap:
            image = bitmap.to_pil().convert("RGB")
    # Both sides were rounded, so the image may be a pixel or two too large. Resizing it would blur small print.
    return image.crop((0, 0, *size))

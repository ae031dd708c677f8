"""Adds and removes the apostrophe that keeps a spreadsheet from running a cell's text as a formula."""

import re

# Text that already starts with apostrophes gets one more, so that removing one always restores it.
# A negative number is not a formula.
_LIKE_A_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")


def as_text_cell(text: str) -> str:
    """Return the text with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text}" if _LIKE_A_FORMULA.match(text) else text


def from_text_cell(cell: str) -> str:
    """Return the cell's text without the apostrophe that `as_text_cell` added."""
    return cell[1:] if cell.startswith("'") and _LIKE_A_FORMULA.match(cell, 1) else cell

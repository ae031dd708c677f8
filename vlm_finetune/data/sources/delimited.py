"""Reads CSV and TSV files with Python's `csv` module, and escapes cells that look like formulas.

Every cell stays text.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import PREDICTION, chosen_columns, known_names, plain_name
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import Record
from vlm_finetune.utils.errors import UserError

HEADER_LINES = 30
_QUOTING = 'Put a cell that contains a quote, a line break or the separator in quotes, and double its quotes ("").'
# Text that already starts with apostrophes gets one more, so that removing one always restores it.
# A negative number is not a formula.
_LIKE_A_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")


def read_delimited(path: Path, settings: DataSettings) -> Iterator[Record]:
    """Yield the records of a CSV or TSV file, after finding its header line and its separator."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_ROW_CHARACTERS))  # the module has no limit per reader
    known = known_names(settings)
    above, delimiter, header = _find_header(path, known)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as `a, b, c`
    # `predict` writes each cell exactly. In other files, a CR in a cell is the line end of the editor that saved it.
    lines = text.lines(path, keep_line_ends=PREDICTION in header)
    reader = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header = _made_up_names(header, settings) if _is_a_row(header, settings) else []
    while True:
        location = f"{path}:{above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # This cannot be skipped as a bad row: after a stray quote, nothing shows where the next row starts.
            raise UserError(f"{location}: its quotes do not pair up ({error}). {_QUOTING}") from error
        if not header:
            header = _names(cells, known, location)
        elif [cell.strip() for cell in cells] != header:  # concatenated files repeat the header
            yield Record(location, _fields(header, cells))


def _find_header(path: Path, known: set[str]) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, the separator, and the header's cells.

    The header is the line that, with one of the separators, gives the most known column names. Lines above it are a
    title.
    """
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    best, found = (0, 0, False), (0, delimiters[0], [""])
    for above, line in enumerate(islice(text.lines(path), HEADER_LINES)):
        is_a_row = any(is_image_name(cell.strip(' "\n')) for cell in re.split(f"[{delimiters}]", line[:10_000]))
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
                names = {plain_name(cell.strip(' "')) for cell in cells} - {""}
                # Two cells are enough to beat a title. More must not count, or a wide row would beat the header.
                separates_an_image = above == found[0] and len(cells) > 1 and any(map(is_image_name, cells))
                score = 0 if is_a_row else len(names & known), min(len(names), 2), separates_an_image
                if score > best:
                    best, found = score, (above, delimiter, cells)
    return found


def _is_a_row(cells: list[str], settings: DataSettings) -> bool:
    """Return whether the first line is data and not a header.

    No column is named after an image file, and a header of unknown names does not start with a question.
    """
    if any(name.startswith("column_") and name not in map(plain_name, cells) for name in chosen_columns(settings)):
        return True
    is_unknown = not known_names(settings) & set(map(plain_name, cells))
    return any(map(is_image_name, cells)) or (is_unknown and cells[0].rstrip().endswith("?"))


def _made_up_names(first: list[str], settings: DataSettings) -> list[str]:
    """Return column names for a file that has no header.

    A column is named after its role where the first row leaves no doubt. The others are column_1, column_2 and so on,
    which the column flags can name.
    """
    names = [f"column_{number}" for number in range(1, len(first) + 1)]
    if set(names) & set(chosen_columns(settings)):
        return names
    texts = [index for index, cell in enumerate(first) if not is_image_name(cell)]
    if len(texts) == 1:
        names[texts[0]] = "question" if first[texts[0]].rstrip().endswith("?") and not settings.prompt else "text"
    elif len(texts) == 2:
        asking = [index for index in texts if first[index].rstrip().endswith(("?", "\uff1f"))]
        question = asking or [index for index in texts[:1] if " " in first[index].strip() and not settings.prompt]
        if question:
            texts.remove(question[0])
            names[question[0]], names[texts[0]] = "question", "answer"
    return names


def _names(cells: list[str], known: set[str], location: str) -> list[str]:
    """Return the header's names, with a number added to each repeated one. Raise UserError if a known name repeats."""
    names = [cell.strip() for cell in cells]
    for index, name in enumerate(names):
        if name and name in names[:index]:
            if plain_name(name) in known:
                raise UserError(f"{location}: two columns are named {name}. Rename one.")
            names[index] = f"{name} ({index + 1})"
    return names


def _fields(header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    """Return one row's cells by column name, or a BadRow if the row has more cells than the header."""
    named = max((index for index, name in enumerate(header, 1) if name), default=0)
    if any(cell.strip() for cell in cells[named:]):
        return BadRow(f"it has {len(cells)} cells, and the header has {named}. {_QUOTING}")
    cells += [""] * (named - len(cells))
    if PREDICTION in header:  # `predict` wrote this file, and escaped its formulas
        cells = list(map(from_text_cell, cells))
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def as_text_cell(text: str) -> str:
    """Return the text with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text}" if _LIKE_A_FORMULA.match(text) else text


def from_text_cell(cell: str) -> str:
    """Return the cell's text without the apostrophe that `as_text_cell` added."""
    return cell[1:] if cell.startswith("'") and _LIKE_A_FORMULA.match(cell, 1) else cell

"""Opens text files as UTF-8, and limits the length of a line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from vlm_finetune.utils.errors import UserError

MAX_ROW_CHARACTERS = 64_000_000


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open a UTF-8 file, with or without a byte order mark. Raise UserError if it cannot be read or decoded."""
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text. Save it again with the encoding UTF-8; in Excel, as 'CSV UTF-8'."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path, keep_line_ends: bool = False) -> Iterator[str]:
    """Yield the lines of a file. A CR or a CRLF becomes LF, unless `keep_line_ends` is set."""
    with open_text(path, "" if keep_line_ends else None) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            yield line


def too_long(path: Path, line: int) -> UserError:
    """Return the error for a row that is longer than `MAX_ROW_CHARACTERS`."""
    return UserError(
        f"{path}:{line}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Put each row on a line of its own, and large images in files."
    )

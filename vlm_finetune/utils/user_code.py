"""Functions that the user names as `FILE.py:FUNCTION`."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlm_finetune.utils.errors import UserError, first_line


def load_function(reference: str, flag: str) -> Callable[..., Any]:
    """Runs the file. `flag` is what named it, such as `--metric`."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"{flag} {reference} names no function. Write it as FILE.py:FUNCTION.")
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"The {flag} file {path} does not exist.")
    sys.path.insert(0, folder := str(path.parent.absolute()))  # as for a script, which may import its neighbours
    try:
        with blamed_on(path):
            function: Callable[..., Any] | None = runpy.run_path(str(path)).get(name)
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise UserError(f"{path} has no function {name}(). Name one that it defines, as in {flag} {path}:FUNCTION.")
    return function


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """An error in the block is the user's, at the last line of this file that it passed through."""
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}:{lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {first_line(error)}") from error

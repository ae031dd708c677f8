"""Defines the two errors that are shown as a message without a traceback, and helps to word such messages."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(Exception):
    """Raised when the user's input is wrong. The message names the cause and the fix."""


class RunError(Exception):
    """Raised when a run fails for a reason that the message explains."""


class Halted(RunError):
    """Raised when a run ends for a reason that other settings would not cure: a signal, or a full disk."""


def raise_together(problems: Iterable[str]) -> None:
    """Raise one `UserError` that lists all problems, if there are any, so that the user can fix them in one try."""
    found = list(problems)
    if len(found) == 1:
        raise UserError(found[0])
    if found:
        raise UserError(f"{len(found)} problems:\n" + "\n".join(f"  - {problem}" for problem in found))


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name nearest to `name`, or lists all of them if none is near."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


@contextmanager
def full_disk_explained(next_step: str = "run the command again") -> Iterator[None]:
    """Turn any library's failure on a full disk into an error that says what to do."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        # safetensors and tokenizers raise classes of their own, which carry only the system's words for the cause.
        if not any(os.strerror(code) in str(error) for code in _DISK_IS_FULL):
            raise
        raise Halted(f"The disk is full ({first_line(error)}). Free some space, then {next_step}.") from error


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its class if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

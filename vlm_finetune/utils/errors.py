"""Defines the two errors that are shown as a message without a traceback, and helps to word such messages."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SAVED_RUN_ADVICE = (
    "To answer with less memory, try a lower --batch-size, --use-4bit or a lower --max-image-tokens. "
    "A model is spread over all GPUs that are visible."
)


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


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether Python or one of torch's allocators has run out of memory. Those of a CPU have no class for it."""
    phrases = "can't allocate memory", "out of memory"
    is_named = type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error) for phrase in phrases)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_named)


@contextmanager
def out_of_memory_explained(advice: Callable[[], str] = lambda: SAVED_RUN_ADVICE) -> Iterator[None]:
    """Turn a lack of memory into an error that says what would help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory: {first_line(error)}\n{advice()}") from error


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its class if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

"""The failures that are reported as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """The user's input is wrong. The message names the cause and the mend."""


class RunError(Exception):
    """The run failed for a reason that the message explains."""


def raise_together(problems: Iterable[str]) -> None:
    """Report every problem at once, so that mending them takes one try."""
    found = list(problems)
    if len(found) == 1:
        raise UserError(found[0])
    if found:
        raise UserError(f"{len(found)} problems:\n" + "\n".join(f"  - {problem}" for problem in found))


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them where none is near."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

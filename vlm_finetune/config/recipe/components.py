"""Loads the user's own code that a recipe names, and records it in saved recipes.

A setting such as `data.transform` can be given as a callable, an `fdl.Config`, an `fdl.Partial` or `FILE.py:NAME`.
`load_component` turns any of these into a `Component`: the real object, together with a `SavedCode` that describes it.
Only the `SavedCode` goes into `recipe.json`. Reading that file gives the `SavedCode` back, and runs nothing.
"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import fiddle as fdl

from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.user_code import code_digest, code_name, load_object, user_error

CODE_KEY = "$code"
CODE_SETTINGS = [path for path, declared in DECLARED.items() if declared.about.is_code]


@dataclass(frozen=True)
class SavedCode:
    """Contains what a saved recipe knows about one piece of the user's code."""

    name: str
    digest: str | None = None
    file: str | None = None
    """The code as `FILE.py:NAME`, if it was named in that way."""
    recipe: str | None = None
    """The Python recipe that set the code, as --recipe takes it. Code from a Python call has no file and no recipe."""

    def to_json(self) -> dict[str, Any]:
        return {CODE_KEY: self.name, "digest": self.digest, "file": self.file, "recipe": self.recipe}

    @classmethod
    def from_json(cls, path: str, value: Any) -> Self:
        """Read the value of the setting `path`. In a recipe that was written by hand, it may be `FILE.py:NAME`."""
        if isinstance(value, str):
            return cls(value.rpartition(":")[2], file=value)
        if isinstance(value, dict) and isinstance(value.get(CODE_KEY), str):
            details = [value.get(key) for key in ("digest", "file", "recipe")]
            if all(isinstance(detail, str | None) for detail in details):
                return cls(value[CODE_KEY], *details)
        raise UserError(f"In a JSON recipe, {path} must be FILE.py:NAME or null, not {value!r}.")

    def arguments(self, path: str) -> list[str]:
        """Return the command-line words that name this code again for the setting `path`."""
        flag, reference = DECLARED[path].about.flag, self.file or "FILE.py:NAME"
        return [flag, reference] if flag else ["--set", f"{path}={reference}"]

    def advice(self, path: str) -> str:
        """Return sentences that tell the user how to name this code again, or how to trust it."""
        flag, declared = shlex.join(self.arguments(path)), DECLARED[path]
        keyword = f"{declared.keyword}=..." if declared.about.flag else f"set={{{path!r}: ...}}"
        advice = f"Name it again with {flag} (in Python, {keyword})."
        if self.file:
            return f"{advice} Or pass --trust-remote-code, which runs that file."
        if self.recipe:
            return f"{advice} Or pass --trust-remote-code, which runs the recipe {self.recipe} to get it."
        return advice


@dataclass(frozen=True)
class Component:
    """Represents a piece of the user's code that is ready to be called."""

    value: Any
    saved: SavedCode
    """Its digest is taken when the code is loaded, since calling the code may change its state."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # the user's object may be large, or may not allow copying


def load_component(path: str, given: Any, recipe: str | None = None) -> Component:
    """Load and build what the user gave for the setting `path`.

    Args:
        path: One of `CODE_SETTINGS`.
        given: A callable, an `fdl.Config`, an `fdl.Partial`, or `FILE.py:NAME` that names any of these.
        recipe: The Python recipe that `given` comes from, if there is one.
    """
    if isinstance(given, Component):
        return given
    declared, file = DECLARED[path], None
    label = declared.about.flag or path
    if isinstance(given, SavedCode):
        raise UserError(f"The saved recipe names {given.name} as {path}, which is code. {given.advice(path)}")
    if isinstance(given, str):
        given, file, recipe = load_object(given, label), absolute_reference(given), None
    value = _build(given, label) if isinstance(given, fdl.Buildable) else given
    for problem in declared.problems(value):
        raise UserError(problem)
    return Component(value, SavedCode(code_name(value), code_digest(value), file, recipe))


def absolute_reference(reference: str) -> str:
    """Return `FILE.py` or `FILE.py:NAME` with an absolute path, so that it means the same from any folder."""
    return str(Path(reference).expanduser().absolute())


def code_in(recipe: fdl.Config) -> dict[str, Any]:
    """Return the values of the code settings that the recipe sets, by path, in whatever form they have."""
    values = {}
    for path in CODE_SETTINGS:
        section, name = path.split(".")
        value = fdl.ordered_arguments(getattr(recipe, section)).get(name)
        if value is not None:
            values[path] = value
    return values


def saved_code_in(document: dict[str, Any]) -> dict[str, SavedCode]:
    """Return the code that a recipe from `to_json` records, by path."""
    records = {}
    for path in CODE_SETTINGS:
        section, name = path.split(".")
        value = document.get(section, {}).get(name)
        if value is not None:
            records[path] = SavedCode.from_json(path, value)
    return records


def _build(buildable: fdl.Buildable, label: str) -> Any:
    try:
        return fdl.build(buildable)
    except Exception as error:
        advice = " For a class that gets further arguments later, use fdl.Partial in place of fdl.Config."
        lacks_arguments = isinstance(error, TypeError) and "missing" in first_line(error)
        raise user_error(error, f"Building {label}", advice if lacks_arguments else "") from error

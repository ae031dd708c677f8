"""How a setting is declared: its default, its help, what it affects, its flag and its range, in one place."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import reduce
from typing import Any, ClassVar, Self

from vlm_finetune.config.types import conforms, describe
from vlm_finetune.utils.errors import suggestion


class Affects(Flag):
    """The saved work that another value of a setting makes invalid."""

    NOTHING = 0
    INDEX = auto()
    """The rows are scanned again. A resume is refused if they come out differently."""
    RESUME = auto()
    PREDICTIONS = auto()
    INPUTS = auto()
    """It picks the model or the rows, which all three compare by content, wherever they lie."""


NOTHING = Affects.NOTHING
INDEX, RESUME, PREDICTIONS, INPUTS = Affects


@dataclass(frozen=True)
class About:
    help: str
    affects: Affects
    flag: str | None = None
    metavar: str | None = None
    saved_as: tuple[str, str] | None = None
    """The label that saved files hold it under, and the section's attribute with the value. By default its own."""
    is_path: bool = False
    on_saved_runs: bool = False
    """Whether `evaluate` and `predict` take its flag too."""
    minimum: float | None = None
    above: float | None = None
    below: float | None = None

    def broken_bound(self, value: float) -> str | None:
        # Negated, so that NaN breaks every bound.
        if self.minimum is not None and not value >= self.minimum:
            return f"at least {self.minimum}"
        if self.above is not None and not value > self.above:
            return f"above {self.above}"
        if self.below is not None and not value < self.below:
            return f"below {self.below}"
        return None


def setting(default: Any, help: str, affects: Affects, usage: str = "", **about: Any) -> Any:
    """`usage` is its flag as the help shows it, such as `--cache-dir DIR`."""
    flag, _, metavar = usage.partition(" ")
    described = About(help, affects, flag or None, metavar or None, **about)
    return field(default_factory=lambda: copy.copy(default), metadata={"about": described})


@dataclass(frozen=True)
class Declared:
    """One setting, as flags, overrides and error messages see it."""

    path: str
    annotation: Any
    about: About
    default: Any

    @property
    def label(self) -> str:
        return f"{self.about.flag} ({self.path})" if self.about.flag else self.path

    @property
    def keyword(self) -> str:
        return str(self.about.flag).removeprefix("--").replace("-", "_")

    def problems(self, value: Any) -> Iterator[str]:
        if not conforms(value, self.annotation):
            yield f"{self.label} must be {describe(self.annotation)}, not {value!r}."
        elif isinstance(value, int | float) and (bound := self.about.broken_bound(value)):
            yield f"{self.label} must be {bound}, not {value}."


@dataclass(kw_only=True, slots=True)
class Section:
    @classmethod
    def subsections(cls) -> dict[str, type["Section"]]:
        hints = typing.get_type_hints(cls)
        return {name: hint for name, hint in hints.items() if inspect.isclass(hint) and issubclass(hint, Section)}

    @classmethod
    def declared(cls, prefix: str = "") -> dict[str, Declared]:
        """This section's own settings, by name."""
        hints = typing.get_type_hints(cls)
        return {
            own.name: Declared(prefix + own.name, hints[own.name], own.metadata["about"], own.default_factory())
            for own in dataclasses.fields(cls)
            if "about" in own.metadata and own.default_factory is not dataclasses.MISSING
        }

    @classmethod
    def all_declared(cls, prefix: str = "") -> Iterator[Declared]:
        yield from cls.declared(prefix).values()
        for name, section in cls.subsections().items():
            yield from section.all_declared(f"{prefix}{name}.")

    def affecting(self, what: Affects, prefix: str = "") -> dict[str, Any]:
        """The values that are compared, here and in the sections below, by their labels in saved files."""
        values = {}
        for name, declared in self.declared(prefix).items():
            if what in declared.about.affects:
                label, attribute = declared.about.saved_as or (declared.about.flag or declared.path, name)
                values[label] = getattr(self, attribute)
        for name in self.subsections():
            values |= getattr(self, name).affecting(what, f"{prefix}{name}.")
        return values

    def assign(self, path: str, value: Any) -> None:
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, self), name, value)

    def value_problems(self, prefix: str = "") -> Iterator[str]:
        """Values of the wrong type or out of range, here and in the sections below."""
        for name, declared in self.declared(prefix).items():
            yield from declared.problems(getattr(self, name))
        for name in self.subsections():
            yield from getattr(self, name).value_problems(f"{prefix}{name}.")

    def conflicts(self) -> Iterator[str]:
        """Settings that are each valid and cannot work together."""
        for name in self.subsections():
            yield from getattr(self, name).conflicts()


@dataclass(kw_only=True, slots=True)
class OpenSection(Section):
    """A section that also takes the arguments of a library's class, and hands them on in `extra`."""

    extra_affects: ClassVar[Affects]
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def collect(cls, **values: Any) -> Self:
        own = {name: values.pop(name) for name in cls.declared() if name in values}
        return cls(**own, extra=values)

    def upstream(self) -> Callable[..., Any]:
        """The class whose arguments `extra` holds. Slow: it imports the library."""
        raise NotImplementedError

    def reserved(self) -> dict[str, str]:
        """Upstream arguments that we set ourselves, each with what to use in its place."""
        return {}

    def affecting(self, what: Affects, prefix: str = "") -> dict[str, Any]:
        others = {f"other {prefix.rstrip('.')} settings": self.extra} if what in self.extra_affects else {}
        return Section.affecting(self, what, prefix) | others

    def extra_annotations(self) -> dict[str, Any]:
        upstream = self.upstream()
        if dataclasses.is_dataclass(upstream):  # its inherited fields resolve only in their own modules
            hints = typing.get_type_hints(upstream)
            return {each.name: hints[each.name] for each in dataclasses.fields(upstream) if each.init}
        parameters = inspect.signature(upstream, eval_str=True).parameters
        return {name: Any if p.annotation is p.empty else p.annotation for name, p in parameters.items()}

    def value_problems(self, prefix: str = "") -> Iterator[str]:
        yield from Section.value_problems(self, prefix)
        annotations = self.extra_annotations() if self.extra else {}
        for name, value in self.extra.items():
            if name in self.reserved():
                yield f"{prefix}{name} cannot be set: use {self.reserved()[name]}."
            elif name not in annotations:
                known = [prefix + other for other in [*self.declared(), *annotations] if other not in self.reserved()]
                yield f"There is no setting {prefix}{name}. {suggestion(prefix + name, known)}"
            elif not conforms(value, annotations[name]):
                yield f"{prefix}{name} must be {describe(annotations[name])}, not {value!r}."

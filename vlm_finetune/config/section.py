"""Declares settings. Each setting has its default, help text, flag, range and effect on saved work in one place."""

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
from vlm_finetune.utils.user_code import code_identity, pack, unpack


class Affects(Flag):
    """Lists the kinds of saved work that become invalid when a setting changes."""

    NOTHING = 0
    INDEX = auto()
    """The rows are scanned again. A resume is refused if they come out differently."""
    RESUME = auto()
    """A run cannot be resumed with another value."""
    PREDICTIONS = auto()
    """A half-written file of predictions cannot be continued with another value."""
    INPUTS = auto()
    """The setting picks the model or the rows. The other three compare those by their content, and not by name."""


NOTHING = Affects.NOTHING
INDEX, RESUME, PREDICTIONS, INPUTS = Affects


@dataclass(frozen=True)
class About:
    """Describes a setting, apart from its type and its default."""

    help: str
    affects: Affects
    flag: str | None = None
    metavar: str | None = None
    saved_as: tuple[str, str] | None = None
    """The setting's label in saved files, and the section's attribute with the value. By default, the setting's own."""
    is_path: bool = False
    is_code: bool = False
    """Whether the value is the user's own code. See `config.recipe.components`."""
    on_saved_runs: bool = False
    """Whether `evaluate` and `predict` take the flag too."""
    minimum: float | None = None
    above: float | None = None
    below: float | None = None

    def broken_bound(self, value: float) -> str | None:
        """Return the bound that `value` breaks, in words, or None if it is in range."""
        # The comparisons are negated, so that NaN breaks every bound.
        if self.minimum is not None and not value >= self.minimum:
            return f"at least {self.minimum}"
        if self.above is not None and not value > self.above:
            return f"above {self.above}"
        if self.below is not None and not value < self.below:
            return f"below {self.below}"
        return None


def setting(default: Any, help: str, affects: Affects, usage: str = "", **about: Any) -> Any:
    """Return the dataclass field that declares a setting.

    Args:
        default: The default value.
        help: The text for `--help` and for the manual's page of settings.
        affects: The saved work that another value makes invalid.
        usage: The flag as `--help` shows it, such as `--cache-dir DIR`. Without one, only `--set` reaches the setting.
        about: Any other field of `About`.
    """
    flag, _, metavar = usage.partition(" ")
    described = About(help, affects, flag or None, metavar or None, **about)
    return field(default_factory=lambda: copy.copy(default), metadata={"about": described})


@dataclass(frozen=True)
class Declared:
    """Contains the declaration of one setting, from which its flag and its error messages are made."""

    path: str
    annotation: Any
    about: About
    default: Any

    @property
    def label(self) -> str:
        """Return the setting's name in error messages, such as `--gbs (data.gbs)`."""
        return f"{self.about.flag} ({self.path})" if self.about.flag else self.path

    @property
    def keyword(self) -> str:
        """Return the flag as a Python keyword, such as `max_steps`."""
        return str(self.about.flag).removeprefix("--").replace("-", "_")

    def problems(self, value: Any) -> Iterator[str]:
        """Yield a message if `value` has the wrong type or is out of range."""
        if not conforms(value, self.annotation):
            yield f"{self.label} must be {describe(self.annotation)}, not {value!r}."
        elif isinstance(value, int | float):
            bound = self.about.broken_bound(value)
            if bound:
                yield f"{self.label} must be {bound}, not {value}."


@dataclass(kw_only=True, slots=True)
class Section:
    """Represents a group of settings. Each field of a subclass is a `setting(...)` or another section."""

    @classmethod
    def subsections(cls) -> dict[str, type["Section"]]:
        """Return the classes of the sections directly inside this one, by name."""
        hints = typing.get_type_hints(cls)
        return {name: hint for name, hint in hints.items() if inspect.isclass(hint) and issubclass(hint, Section)}

    @classmethod
    def declared(cls, prefix: str = "") -> dict[str, Declared]:
        """Return the declarations of the settings directly in this section, by name."""
        hints = typing.get_type_hints(cls)
        return {
            item.name: Declared(prefix + item.name, hints[item.name], item.metadata["about"], item.default_factory())
            for item in dataclasses.fields(cls)
            if "about" in item.metadata and item.default_factory is not dataclasses.MISSING
        }

    @classmethod
    def all_declared(cls, prefix: str = "") -> Iterator[Declared]:
        """Yield the declarations of the settings in this section and in all sections inside it."""
        yield from cls.declared(prefix).values()
        for name, section in cls.subsections().items():
            yield from section.all_declared(f"{prefix}{name}.")

    def affecting(self, what: Affects, prefix: str = "") -> dict[str, Any]:
        """Return the values of all settings that affect `what`, by their labels in saved files.

        The user's own code is given by its name and digest, and is left out where there is none.
        """
        values = {}
        for name, declared in self.declared(prefix).items():
            if what not in declared.about.affects:
                continue
            label, attribute = declared.about.saved_as or (declared.about.flag or declared.path, name)
            value = getattr(self, attribute)
            if not declared.about.is_code:
                values[label] = value
            elif value is not None:
                values[label] = code_identity(value)
        for name in self.subsections():
            values |= getattr(self, name).affecting(what, f"{prefix}{name}.")
        return values

    def assign(self, path: str, value: Any) -> None:
        """Set the setting at a dotted path, such as `lora.rank`."""
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, self), name, value)

    def value_problems(self, prefix: str = "") -> Iterator[str]:
        """Yield a message for each value that has the wrong type or is out of range, in inner sections too."""
        for name, declared in self.declared(prefix).items():
            yield from declared.problems(getattr(self, name))
        for name in self.subsections():
            yield from getattr(self, name).value_problems(f"{prefix}{name}.")

    def conflicts(self) -> Iterator[str]:
        """Yield a message for each set of settings that are valid alone, but cannot work together."""
        for name in self.subsections():
            yield from getattr(self, name).conflicts()

    def __reduce__(self) -> tuple[Any, ...]:
        """Let pickle send the section to a loader or scan process, even if it contains a lambda."""
        values = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        code_names = [name for name, declared in self.declared().items() if declared.about.is_code]
        code = {name: values.pop(name) for name in code_names}
        return _unpickle_section, (type(self), values, pack(code))

    def __copy__(self) -> Self:
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the values, but share the user's code, which may not allow copying."""
        code_names = [name for name, declared in self.declared().items() if declared.about.is_code]
        names = [item.name for item in dataclasses.fields(self) if item.name not in code_names]
        return dataclasses.replace(self, **{name: copy.deepcopy(getattr(self, name), memo) for name in names})


def _unpickle_section(section: type[Section], values: dict[str, Any], packed_code: bytes) -> Section:
    return section(**values, **unpack(packed_code))


@dataclass(kw_only=True, slots=True)
class OpenSection(Section):
    """Represents a section that also takes any argument of a library's class. It keeps those arguments in `extra`."""

    extra_affects: ClassVar[Affects]
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def collect(cls, **values: Any) -> Self:
        """Build the section from keywords, and put those that it does not declare into `extra`."""
        declared = {name: values.pop(name) for name in cls.declared() if name in values}
        return cls(**declared, extra=values)

    def upstream(self) -> Callable[..., Any]:
        """Return the library's class that takes the arguments in `extra`. This is slow: it imports the library."""
        raise NotImplementedError

    def reserved(self) -> dict[str, str]:
        """Return the arguments of the library's class that we set ourselves, each with what to use in its place."""
        return {}

    def affecting(self, what: Affects, prefix: str = "") -> dict[str, Any]:
        others = {f"other {prefix.rstrip('.')} settings": self.extra} if what in self.extra_affects else {}
        return Section.affecting(self, what, prefix) | others

    def extra_annotations(self) -> dict[str, Any]:
        """Return the type of each argument that the library's class takes, by name."""
        upstream = self.upstream()
        if dataclasses.is_dataclass(upstream):  # its inherited fields resolve only in their own modules
            hints = typing.get_type_hints(upstream)
            return {item.name: hints[item.name] for item in dataclasses.fields(upstream) if item.init}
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

"""The keys of a row, a turn or a part. Each is taken, or else it is listed as ignored."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import chosen_columns, chosen_names, plain_name
from vlm_finetune.data.layouts.values import is_empty
from vlm_finetune.data.row import BadRow

Agree = Callable[[str, set[str]], set[str]]
"""Given a topic and the ways in which one row can be read, those of them that fit every row of its file."""


class Cells:
    """An object's values under their keys' plain names, without those of `data.ignore_keys`."""

    def __init__(self, fields: dict[str, Any], settings: DataSettings, path: str = "") -> None:
        self.settings, self._path = settings, path
        self._fields = dict(fields)
        self.read: dict[str, None] = {}
        """The keys that were taken, as the data spells them."""
        self._inner: list[Cells] = []
        self._written: dict[str, list[str]] = {}
        ignored = chosen_names(settings.ignore_keys)
        for name in fields:
            if plain_name(name) not in ignored:
                self._written.setdefault(plain_name(name), []).append(name)

    @classmethod
    def of_row(cls, fields: dict[str, Any], settings: DataSettings) -> Self:
        """A column flag such as `data.image` reaches into an object."""
        cells = cls(fields, settings)
        opened: dict[str, Cells] = {"": cells}
        for name in (name for name in chosen_columns(settings) if "." in name and name not in cells):
            *parents, last = name.split(".")
            holder, path = opened[""], ""
            for parent in parents:
                if (path := f"{path}.{parent}") not in opened:
                    value = holder.take(parent)
                    opened[path] = holder.inside(value if isinstance(value, dict) else {}, parent)
                holder = opened[path]
            if last in holder:
                cells._fields[name], cells._written[name] = holder.take(last), [name]
        return cells

    def inside(self, fields: dict[str, Any], key: str) -> "Cells":
        """Those of an object that stands under this key."""
        self._inner.append(inner := Cells(fields, self.settings, f"{self._path}{key}."))
        return inner

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def names(self) -> list[str]:
        return list(self._written)

    def values(self) -> Iterator[Any]:
        return (self._fields[key] for keys in self._written.values() for key in keys)

    def written(self, key: str) -> Any:
        """Whether it is ignored on purpose or not."""
        return self._fields.get(key)

    def spelled(self, name: str) -> str:
        return self._written[name][0]

    def first(self, names: Iterable[str | None]) -> str | None:
        """By name, not by content: an empty answer must not be filled from some other column."""
        return next((plain for name in names if name and (plain := plain_name(name)) in self._written), None)

    def filled(self, names: Iterable[str]) -> str | None:
        """By content, for keys that are other spellings of each other. Arrow gives every object all keys."""
        return next((name for name in names if name in self and self.peek(name) is not None), None)

    def peek(self, name: str | None) -> Any:
        """None for a cell that is missing or empty."""
        filled = [written for written in self._written.get(name or "", ()) if not is_empty(self._fields[written])]
        if len(filled) > 1:
            raise BadRow(f"its columns {filled[0]!r} and {filled[1]!r} have the same name. Rename one.")
        return self._fields[filled[0]] if filled else None

    def take(self, name: str | None) -> Any:
        self.read.update(dict.fromkeys(self._written.get(name or "", ())))
        return self.peek(name)

    def take_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.take(plain_name(name))

    def take_text(self, name: str) -> Any:
        """As `take`, but white space counts."""
        return self._fields[self.spelled(name)] if (value := self.take(name)) is None else value

    def unread(self) -> dict[str, Any]:
        """What is left that holds something, by plain name."""
        keys = ((name, key) for name, keys in self._written.items() for key in keys if key not in self.read)
        return {name: self._fields[key] for name, key in keys if _holds_something(self._fields[key])}

    def ignored(self) -> Iterator[str]:
        """The same at every depth, those ignored on purpose too, spelled as `messages.content.detail`."""
        for key, value in self._fields.items():
            if key not in self.read and _holds_something(value):
                yield self._path + key
        for inner in self._inner:
            yield from inner.ignored()


def _holds_something(value: Any) -> bool:
    return not is_empty(value) and value not in ([], {}, "[]", "{}")

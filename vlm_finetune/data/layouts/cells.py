"""Gives layouts the values of a record, a turn or a part, and tracks which keys they have read."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import chosen_columns, chosen_names, plain_name
from vlm_finetune.data.layouts.values import is_empty
from vlm_finetune.data.row import BadRow

Agree = Callable[[str, set[str]], set[str]]
"""A function that resolves an ambiguous value by looking at the whole file.

It gets a topic, such as "box formats", and the interpretations that fit one record. It returns those of them that fit
every record of the file.
"""


class Cells:
    """Looks up an object's values by the plain names of their keys, and hides the keys in `data.ignore_keys`.

    `peek` looks at a value, and `take` also marks it as read. Keys that nothing has read are reported to the user.
    """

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
        """Return the cells of a whole record.

        A column flag with dots, such as `data.image`, reaches into nested objects.
        """
        cells = cls(fields, settings)
        opened: dict[str, Cells] = {"": cells}
        for name in (name for name in chosen_columns(settings) if "." in name and name not in cells):
            *parents, last = name.split(".")
            holder, path = opened[""], ""
            for parent in parents:
                path = f"{path}.{parent}"
                if path not in opened:
                    value = holder.take(parent)
                    opened[path] = holder.inside(value if isinstance(value, dict) else {}, parent)
                holder = opened[path]
            if last in holder:
                cells._fields[name], cells._written[name] = holder.take(last), [name]
        return cells

    def inside(self, fields: dict[str, Any], key: str) -> "Cells":
        """Return the cells of an object that is nested under `key`.

        Its unread keys are reported with those of this one.
        """
        inner = Cells(fields, self.settings, f"{self._path}{key}.")
        self._inner.append(inner)
        return inner

    def __contains__(self, name: str) -> bool:
        return name in self._written

    def names(self) -> list[str]:
        """Return the plain names of all keys."""
        return list(self._written)

    def values(self) -> Iterator[Any]:
        return (self._fields[key] for keys in self._written.values() for key in keys)

    def written(self, key: str) -> Any:
        """Return the value under exactly this key, even if the user has asked to ignore that key."""
        return self._fields.get(key)

    def spelled(self, name: str) -> str:
        """Return a key as the data spells it, given its plain name."""
        return self._written[name][0]

    def first(self, names: Iterable[str | None]) -> str | None:
        """Return the first of these names that is present, even if its value is empty.

        An empty answer must stay empty, and must not be filled from some other column.
        """
        plain_names = (plain_name(name) for name in names if name)
        return next((name for name in plain_names if name in self._written), None)

    def filled(self, names: Iterable[str]) -> str | None:
        """Return the first of these names that has a value.

        Use this for names that mean the same, because Arrow gives every object all keys, with nulls for the missing
        ones.
        """
        return next((name for name in names if name in self and self.peek(name) is not None), None)

    def peek(self, name: str | None) -> Any:
        """Return a value without marking it as read. Return None if it is missing or empty."""
        filled = [written for written in self._written.get(name or "", ()) if not is_empty(self._fields[written])]
        if len(filled) > 1:
            raise BadRow(f"its columns {filled[0]!r} and {filled[1]!r} have the same name. Rename one.")
        return self._fields[filled[0]] if filled else None

    def take(self, name: str | None) -> Any:
        """Return a value and mark it as read. Return None if it is missing or empty."""
        self.read.update(dict.fromkeys(self._written.get(name or "", ())))
        return self.peek(name)

    def take_all(self, names: Iterable[str]) -> None:
        """Mark these keys as read."""
        for name in names:
            self.take(plain_name(name))

    def take_text(self, name: str) -> Any:
        """Return a value and mark it as read, like `take`, but keep a text that is only white space."""
        value = self.take(name)
        return self._fields[self.spelled(name)] if value is None else value

    def unread(self) -> dict[str, Any]:
        """Return the values that are not empty and have not been read, by their plain names."""
        keys = ((name, key) for name, keys in self._written.items() for key in keys if key not in self.read)
        return {name: self._fields[key] for name, key in keys if _has_content(self._fields[key])}

    def unread_by_path(self) -> dict[str, Any]:
        """Return the values of `unread` by the paths of their keys, with those of nested objects."""
        own = {self._path + self.spelled(name): value for name, value in self.unread().items()}
        return own | {path: value for inner in self._inner for path, value in inner.unread_by_path().items()}

    def ignored(self) -> Iterator[str]:
        """Yield the path of each key that has a value and was not read, such as `messages.content.detail`.

        This covers nested objects, and also the keys that the user has asked to ignore.
        """
        for key, value in self._fields.items():
            if key not in self.read and _has_content(value):
                yield self._path + key
        for inner in self._inner:
            yield from inner.ignored()


def _has_content(value: Any) -> bool:
    return not is_empty(value) and value not in ([], {}, "[]", "{}")

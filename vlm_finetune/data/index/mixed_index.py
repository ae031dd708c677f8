"""Several datasets' indexes, end to end, as one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.row_index import Numbers, RowIndex
from vlm_finetune.data.row import Row
from vlm_finetune.utils.files import fingerprint


class MixedIndex(RowIndex):
    """Each dataset keeps its own files, so that another mix scans nothing again. An image has one number in all."""

    def __init__(self, parts: dict[str, RowIndex]) -> None:
        folders = [part.folder for part in parts.values()]
        super().__init__(folders[0].with_name(fingerprint(*folders)))  # it only tells indexes apart
        self.parts, self._names = parts, list(parts)
        self.starts = np.cumsum([0, *map(len, parts.values())])
        """The number of each dataset's first row, and last the number of rows."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedIndex, (self.parts,)

    @cached_property
    def facts(self) -> NDArray[Any]:
        facts = np.concatenate([part.facts for part in self.parts.values()])
        earlier_images = np.cumsum([0, *(len(part.image_numbers) for part in self.parts.values())])
        facts["first_image"] += np.repeat(earlier_images[:-1], np.diff(self.starts))
        return facts

    @cached_property
    def image_numbers(self) -> Numbers:
        parts = zip(self.renumbered_images, self.parts.values(), strict=True)
        return np.concatenate([numbers[part.image_numbers] for numbers, part in parts])

    @property
    def renumbered_images(self) -> list[Numbers]:
        """For each dataset, the number that each of its own images has in the mix."""
        return np.split(self._images[1], np.cumsum([len(part.image_digests) for part in self.parts.values()])[:-1])

    @cached_property
    def links(self) -> NDArray[Any]:
        links = np.concatenate([part.links for part in self.parts.values()])
        links["row"] += np.repeat(self.starts[:-1], [len(part.links) for part in self.parts.values()])
        return links

    @cached_property
    def image_digests(self) -> NDArray[np.bytes_]:
        return self._images[0]

    @cached_property
    def _images(self) -> tuple[NDArray[np.bytes_], Numbers]:
        """Numbered as they first appear, as in the index of one file with all these rows."""
        digests = np.concatenate([part.image_digests for part in self.parts.values()])
        _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
        return digests[np.sort(firsts)], np.argsort(np.argsort(firsts))[kinds]

    @cached_property
    def summary(self) -> dict[str, Any]:
        summaries = [part.summary for part in self.parts.values()]
        digest = fingerprint([each["digest"] for each in summaries])
        return _merged(summaries) | {"images": len(self.image_digests), "digest": digest}

    def row(self, number: int) -> Row:
        place = int(self.places_of(number))
        name = self._names[place]
        return replace(self.parts[name].row(number - self.starts[place]), dataset=name)

    def problems(self) -> Iterator[Problem]:
        return chain.from_iterable(part.problems() for part in self.parts.values())

    def rows_in_part(self, rows: Numbers, place: int) -> Numbers:
        """Return those of these rows that belong to one dataset, by their numbers in its own index."""
        return np.asarray(rows[self.places_of(rows) == place] - self.starts[place])

    def places_of(self, rows: Numbers | int) -> Numbers:
        """The place of each row's dataset in `parts`."""
        return np.asarray(np.searchsorted(self.starts, rows, side="right") - 1)


def _merged(values: list[Any]) -> Any:
    """Counts are added, and names are listed once."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    if isinstance(present[0], dict):
        return {key: _merged([each.get(key) for each in present]) for key in chain.from_iterable(present)}
    if isinstance(present[0], list):
        return list(dict.fromkeys(chain.from_iterable(present)))
    return ", ".join(dict.fromkeys(present)) if isinstance(present[0], str) else sum(present)

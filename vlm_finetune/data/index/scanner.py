"""From rows as they were read to entries of the index: the part of the scan that runs on all cores."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from vlm_finetune.data.encoding.branches import fit_pair, fit_prompt
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.plain_rows import PlainCounter, PlainTurns, full_row
from vlm_finetune.data.encoding.truncation import fit, require_answer
from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.reading import find_images
from vlm_finetune.data.index.row_index import Entry, Measures, identity_of
from vlm_finetune.data.index.video_finder import MediaFinder
from vlm_finetune.data.layouts.requirements import RowRequirements
from vlm_finetune.data.layouts.unsupported_keys import refusal
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.data.sources import Record


@dataclass
class Task:
    rows: list[tuple[str, Path | None, PlainTurns | Row | BadRow, str | None]]
    """For each row: its location, its image root, the row, and its value in --group-column."""
    records: int = 0


@dataclass
class Scanner:
    encoder: RowEncoder
    finder: MediaFinder
    limit: int | None
    truncate: bool
    purpose: RowRequirements
    keeps_reasoning: bool
    _compared: set[Hashable] = field(default_factory=set)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_counter"}

    def __call__(self, task: Task) -> tuple[int, list[Entry | Problem], str]:
        entries = [
            self._plain(location, root, row, group)
            if isinstance(row, list)
            else self._entry(location, root, row, group)
            for location, root, row, group in task.rows
        ]
        stamps = "".join(stamp + "\n" for stamp in self.finder.stamps)
        self.finder.stamps.clear()
        return task.records, entries, stamps

    @cached_property
    def _counter(self) -> PlainCounter | None:
        return PlainCounter.of(self.encoder)

    def _plain(self, location: str, root: Path | None, turns: PlainTurns, group: str | None) -> Entry | Problem:
        """The first row of each case is also encoded in full. After any difference, all rows are."""
        try:
            found = self._found(turns, root or Path.cwd())
        except BadRow as problem:
            return self._entry(location, root, full_row(turns), group, problem)
        entry, case = self._quickly(location, found, group)
        if entry and (case is None or case in self._compared):
            return entry
        in_full = self._entry(location, root, full_row(turns), group)
        if entry:
            self._compared.add(case)
            self._counter = self._counter if entry == in_full else None
        return in_full

    def _found(self, turns: PlainTurns, root: Path) -> PlainTurns:
        found = []
        for role, parts, trained in turns:
            own: list[Any] = []
            for part in parts:
                own += (part,) if type(part) is str else self.finder.find(part[0], root)
            found.append((role, own, trained))
        return found

    def _quickly(self, location: str, turns: PlainTurns, group: str | None) -> tuple[Entry | None, Hashable]:
        case = None

        def measure(identity: int) -> Measures | None:
            nonlocal case
            if known := self.finder.earlier and self.finder.earlier.measures(identity):
                return known
            counted = self._counter and self._counter.count(turns)
            if not counted or (self.limit and counted.tokens > self.limit):
                return None
            case = counted.case
            return Measures.of(*counted[:3], [counted.first_image])

        return Entry.plain(location, turns, group, measure), case

    def _entry(
        self, location: str, root: Path | None, row: Row | BadRow, group: str | None, unfound: BadRow | None = None
    ) -> Entry | Problem:
        """`unfound` is why an image could not be found, which may have taken a download's time limit."""
        try:
            if isinstance(row, Row) and self.purpose.needs_answer:
                require_answer(row.turns)
                if self.encoder.spec.is_seq2seq and (reasoning := row.turns[-1].reasoning):
                    raise refusal(f"the model has no place for {reasoning.key}", reasoning.key)
            row = self.encoder.boxes.written(find_images(Record(location, {}, root), unfound or row, self.finder))
            row = replace(row, group=group)
            if known := self.finder.earlier and self.finder.earlier.measures(identity_of(row)):
                return Entry.measured(row, known)
            if row.rejected or self.purpose.objective == "grpo":
                fitted, fork = (fit_pair if row.rejected else fit_prompt)(row, self.encoder, self.limit, self.truncate)
                for side in fitted.row.sides if row.rejected and self.keeps_reasoning else ():
                    if any("</think>" in turn.text for turn in side.turns):
                        self.encoder.chat.refuse_lost_reasoning(side.turns, self.encoder.encode(side).text)
                return Entry.of(*fitted, fork)
            fitted = fit(row, self.encoder, self.limit, self.truncate)
            if self.keeps_reasoning:
                self.encoder.chat.refuse_lost_reasoning(fitted.row.turns, fitted.encoded.text)
            return Entry.of(*fitted)
        except BadRow as problem:
            return Problem(location, str(problem))

"""The output of `predict`: written a batch at a time, continued after an interruption, and never overwritten."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from filelock import FileLock, Timeout

from vlm_finetune.commands.predict import tables
from vlm_finetune.data.index.reading import json_line
from vlm_finetune.data.layouts.calls import PREDICTED_CALLS
from vlm_finetune.data.row import Generation, MediaFile, Row
from vlm_finetune.data.sources import Record
from vlm_finetune.engine.generation.answerer import Answerer
from vlm_finetune.engine.generation.generator import Sampling
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import fingerprint, write_atomically
from vlm_finetune.utils.terminal import warn

COLUMN, CONFIDENCE, CUT = "prediction", "confidence", "prediction_cut"
_OF_A_PREDICTION = (CONFIDENCE, CUT, PREDICTED_CALLS)
SUFFIXES = (".jsonl", *tables.SUFFIXES)
_FIRST_RELEASE_JOB = ("weights", "--prompt", "--max-new-tokens")
"""Its job file holds one digest of these."""


class PredictionFile:
    """Call `check_next` with each input record, then `continue_after`, then `append`."""

    def __init__(self, path: Path, job: dict[str, Any], existing: BinaryIO | None, table: tables.Table | None) -> None:
        self._path, self._job, self._table = path, job, table
        self._added = [COLUMN] + [CONFIDENCE] * job["--confidence"] + [CUT]
        self._lines = (line for line in existing or () if self._count_bytes(line))
        self._answered: list[tuple[str, str]] = []
        """For each line that is there, the place of its row and a digest of what the row asks now."""
        self._read_bytes = self._kept_bytes = 0
        self._ends_its_line = True
        self._job_file = path.with_name(f".{path.name}.job")
        """What the lines cannot say: first the weights and settings that answered, then a digest of each prompt."""
        self._saved_prompts: list[str] = []
        self._is_accepted = self._is_appending = self._has_warned = False

    @classmethod
    @contextmanager
    def opened(cls, path: Path, job: dict[str, Any]) -> Iterator[Self]:
        table = tables.Table(path) if path.suffix.lower() in tables.SUFFIXES else None
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
                is_begun = path.exists() and (not table or path.stat().st_size > 0)
                if table and is_begun and not table.is_as_written():
                    _refuse(path, "predict did not write it, or it has been changed since")
                existing = stack.enter_context((table.lines if table else path).open("rb")) if is_begun else None
            except Timeout as error:
                raise UserError(f"Another predict is writing to {path}. Choose another --output.") from error
            except OSError as error:
                raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from error
            file = cls(path, job, existing, table)
            try:
                yield file
            finally:
                file.write_table()

    def check_next(self, record: Record, row: Row) -> None:
        """Compare the next line that is already there, if any, with the record that it should answer."""
        self._check_confidence(record)
        if (line := next(self._lines, None)) is None:
            return
        if not self._answered:
            self._saved_prompts = self._checked_job()
        expected = self._line(record, Generation([], "", True))
        if self._columns(line) == self._columns(expected):
            self._answered.append((record.location, _prompt_digest(row)))
            self._kept_bytes, self._ends_its_line = self._read_bytes, line.endswith(b"\n")
            return
        head = expected[: expected.rindex(f'"{COLUMN}"'.encode())]
        was_cut_short = not line.endswith(b"\n") and not self._columns(line) and line[: len(head)] == head[: len(line)]
        if not was_cut_short:
            self._refuse(f"its row {len(self._answered) + 1} is not a prediction for {record.location}")

    def _check_confidence(self, record: Record) -> None:
        """Beside a prediction, a confidence may be ours or the user's."""
        if CONFIDENCE not in (fields := _fields(record)):
            return
        column, is_asked_for = f"{record.location} has a column {CONFIDENCE}", CONFIDENCE in self._added
        if is_asked_for and COLUMN not in fields:
            raise UserError(f"{column}, which --confidence would replace. Rename it.")
        if not is_asked_for and COLUMN in fields and not self._has_warned:
            self._has_warned = True
            warn(f"{column}, which is kept and says nothing of the new {COLUMN}. --confidence would replace it.")

    def continue_after(self) -> int:
        """How many rows are answered already. Their predictions stay, with any corrections."""
        if next(self._lines, None) is not None:
            self._refuse("it has more rows than the dataset")
        if self._answered and not self._saved_prompts:
            warn(f"Nothing says which model and images {self._path} was written with. Delete it if they were others.")
        for (location, now), before in zip(self._answered, self._saved_prompts, strict=False):
            if now != before:
                self._refuse(f"the image or the question of {location} has changed since it was answered")
        self._is_accepted = True
        return len(self._answered)

    def _checked_job(self) -> list[str]:
        """Refuses other weights or settings. Returns the digests of the prompts, where they were recorded."""
        if not self._job_file.exists():
            return []
        head, *prompts = self._job_file.read_text(errors="replace").split("\n")
        if head == fingerprint(*(self._job.get(label) for label in _FIRST_RELEASE_JOB)):
            return []
        try:
            saved = {"--confidence": fingerprint(False)} | dict(json.loads(head))
        except (ValueError, TypeError):
            self._refuse("it was written with other weights, another --prompt or another --max-new-tokens")
        for label, value in self._job.items():
            if label in saved and saved[label] != fingerprint(value):
                self._refuse("it was written with " + ("other weights" if label == "weights" else f"another {label}"))
        return prompts

    def append(self, rows: Sequence[tuple[Record, Row]], answers: Sequence[Generation]) -> None:
        lines = b"".join(self._line(record, answer) for (record, _), answer in zip(rows, answers, strict=True))
        if not self._is_appending:
            head = json.dumps({label: fingerprint(value) for label, value in self._job.items()})
            write_atomically(self._job_file, "\n".join([head, *(digest for _, digest in self._answered)]).encode())
        with self._job_file.open("a") as job:  # first, so that a kill leaves no answer without its digest
            job.writelines(f"\n{_prompt_digest(row)}" for _, row in rows)
        with (self._table.lines if self._table else self._path).open("ab") as file:
            file.truncate(self._kept_bytes)
            self._kept_bytes += file.write(lines if self._ends_its_line else b"\n" + lines)
        if not self._is_appending:  # from here on the table exists, so deleting it means to start again
            self.write_table()
        self._ends_its_line = self._is_appending = True

    def write_table(self) -> None:
        if self._table and self._is_accepted and self._kept_bytes:
            try:
                self._table.write(self._added)
            except OSError as error:
                mend = "The answers are kept, and the same command writes them."
                raise UserError(f"Cannot write to {self._path}: {error.strerror}. {mend}") from error

    def _line(self, record: Record, answer: Generation) -> bytes:
        values = {COLUMN: answer.text, CONFIDENCE: answer.confidence, CUT: not answer.finished}
        added = {name: values[name] for name in self._added}
        if answer.calls is not None:
            added[PREDICTED_CALLS] = [call.as_json() for call in answer.calls]
        fields = _fields(record)
        stale = {PREDICTED_CALLS, *self._added} - {COLUMN} if COLUMN in fields else set()
        own = {name: value for name, value in fields.items() if name not in stale}
        return json_line(replace(record, fields=own), self._path, **added).encode()

    def _columns(self, line: bytes) -> dict[str, Any] | None:
        """Return a line's columns, with those that we add blanked, or None if the line is no prediction."""
        try:
            fields = json.loads(line, parse_constant=str)
        except ValueError:
            return None
        blanks = dict.fromkeys(name for name in self._added if name != CUT)  # a line of 0.1.0 may lack that one
        if not (isinstance(fields, dict) and blanks.keys() <= fields.keys()):
            return None
        # Versions differ in whether they copy an input's columns of these names.
        return {name: value for name, value in fields.items() if name not in _OF_A_PREDICTION} | blanks

    def _count_bytes(self, line: bytes) -> bool:
        """False for a blank line."""
        self._read_bytes += len(line)
        return bool(line.strip())

    def _refuse(self, reason: str) -> NoReturn:
        _refuse(self._path, reason)


def _refuse(path: Path, reason: str) -> NoReturn:
    raise UserError(f"{path} exists and cannot be continued: {reason}. Delete it, or choose another --output.")


def _fields(record: Record) -> dict[str, Any]:
    assert isinstance(record.fields, dict), "a record that was read has fields"
    return record.fields


def prediction_job(answerer: Answerer, sampling: Sampling, with_confidence: bool) -> dict[str, Any]:
    """Return everything that decides a file's contents, apart from the rows. Errors quote the keys."""
    return answerer.identity() | {
        "--max-new-tokens": sampling.max_new_tokens,
        # The schema is compared as text, because the order of its properties decides their order in the answer.
        "--json-schema": None if sampling.schema is None else json.dumps(sampling.schema),
        "--confidence": with_confidence,
    }


def _prompt_digest(row: Row) -> str:
    """Images count by content, wherever they lie."""
    parts = [(turn.role, part) for turn in row.prompt for part in turn.parts]
    return fingerprint([(role, part.digest if isinstance(part, MediaFile) else astuple(part)) for role, part in parts])

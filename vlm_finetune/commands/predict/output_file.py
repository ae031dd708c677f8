"""Writes the output file of `predict`. It is written a batch at a time, can be continued, and is never overwritten."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, astuple, replace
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
PROBABILITIES, FIELD_CONFIDENCE = "probabilities", "field_confidence"
_PREDICTION_DETAILS = (CONFIDENCE, CUT, PREDICTED_CALLS, PROBABILITIES, FIELD_CONFIDENCE)
SUFFIXES = (".jsonl", *tables.SUFFIXES)
_FIRST_RELEASE_JOB = ("weights", "--prompt", "--max-new-tokens")
"""The job file of version 0.1.0 has a single digest, which covers these three values."""


class PredictionFile:
    """Represents a file of predictions, which an earlier command may have begun.

    Open it with `opened`. Call `check_next` with each input record, then `continue_after` once, and then `append` with
    each batch of new answers.
    """

    def __init__(self, path: Path, job: dict[str, Any], existing: BinaryIO | None, table: tables.Table | None) -> None:
        self._path, self._job, self._table = path, job, table
        self._added = [COLUMN, CONFIDENCE, CUT] if job["--confidence"] else [COLUMN, CUT]
        self._lines = (line for line in existing or () if self._count_bytes(line))
        self._answered: list[tuple[str, str]] = []
        """For each line that the file already has: the location of its row, and a digest of that row's prompt."""
        self._read_bytes = self._kept_bytes = 0
        self._ends_with_newline = True
        self._job_file = path.with_name(f".{path.name}.job")
        """A hidden file with digests of the weights and settings that answered, and then of each row's prompt."""
        self._saved_prompts: list[str] = []
        self._is_accepted = self._is_appending = self._has_warned = False

    @classmethod
    @contextmanager
    def opened(cls, path: Path, job: dict[str, Any]) -> Iterator[Self]:
        """Lock the file at `path` for the block, and yield it. `job` comes from `prediction_job`.

        A CSV or Parquet table is written when the block ends, even after an error.
        """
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
        line = next(self._lines, None)
        if line is None:
            return
        if not self._answered:
            self._saved_prompts = self._checked_job()
        expected = self._line(record, Generation([], "", True))
        if self._columns(line) == self._columns(expected):
            self._answered.append((record.location, _prompt_digest(row)))
            self._kept_bytes, self._ends_with_newline = self._read_bytes, line.endswith(b"\n")
            return
        # A kill may have left the last line incomplete. Such a line is answered again.
        head = expected[: expected.rindex(f'"{COLUMN}"'.encode())]
        was_cut_short = not line.endswith(b"\n") and not self._columns(line) and line[: len(head)] == head[: len(line)]
        if not was_cut_short:
            self._refuse(f"its row {len(self._answered) + 1} is not a prediction for {record.location}")

    def _check_confidence(self, record: Record) -> None:
        """Refuse to replace the user's own `confidence` column, and warn if an old one will be kept.

        Beside a `prediction` column, a `confidence` column may come from us or from the user.
        """
        fields = _fields(record)
        for name, flag in ((PROBABILITIES, "--choices"), (FIELD_CONFIDENCE, "--confidence")):
            if self._job[flag] and name in fields and COLUMN not in fields:
                raise UserError(f"{record.location} has a column {name}, which {flag} would replace. Rename it.")
        if CONFIDENCE not in fields:
            return
        column, is_asked_for = f"{record.location} has a column {CONFIDENCE}", CONFIDENCE in self._added
        if is_asked_for and COLUMN not in fields:
            raise UserError(f"{column}, which --confidence would replace. Rename it.")
        if not is_asked_for and COLUMN in fields and not self._has_warned:
            self._has_warned = True
            warn(f"{column}, which is kept and says nothing of the new {COLUMN}. --confidence would replace it.")

    def continue_after(self) -> int:
        """Return how many rows are already answered. Their predictions stay, with any corrections by the user.

        Raise `UserError` if the file has too many rows, or if a row's prompt has changed since it was answered.
        """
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
        """Refuse a file that other weights or settings wrote. Return the digests of its prompts, if it has them."""
        if not self._job_file.exists():
            return []
        head, *prompts = self._job_file.read_text(errors="replace").split("\n")
        if head == fingerprint(*(self._job.get(label) for label in _FIRST_RELEASE_JOB)):
            return []
        try:
            saved = {"--confidence": fingerprint(False), "--choices": fingerprint(None)} | dict(json.loads(head))
        except (ValueError, TypeError):
            self._refuse("it was written with other weights, another --prompt or another --max-new-tokens")
        for label, value in self._job.items():
            if label in saved and saved[label] != fingerprint(value):
                self._refuse("it was written with " + ("other weights" if label == "weights" else f"another {label}"))
        return prompts

    def append(self, rows: Sequence[tuple[Record, Row]], answers: Sequence[Generation]) -> None:
        """Add these rows and their answers to the file."""
        lines = b"".join(self._line(record, answer) for (record, _), answer in zip(rows, answers, strict=True))
        if not self._is_appending:
            head = json.dumps({label: fingerprint(value) for label, value in self._job.items()})
            write_atomically(self._job_file, "\n".join([head, *(digest for _, digest in self._answered)]).encode())
        with self._job_file.open("a") as job:  # first, so that a kill leaves no answer without its digest
            job.writelines(f"\n{_prompt_digest(row)}" for _, row in rows)
        with (self._table.lines if self._table else self._path).open("ab") as file:
            file.truncate(self._kept_bytes)
            self._kept_bytes += file.write(lines if self._ends_with_newline else b"\n" + lines)
        if not self._is_appending:  # the table must exist early, so that deleting it means to start again
            self.write_table()
        self._ends_with_newline = self._is_appending = True

    def write_table(self) -> None:
        """Write the CSV or Parquet table from the answers so far. For a .jsonl file there is nothing to do."""
        if self._table and self._is_accepted and self._kept_bytes:
            try:
                self._table.write(self._added)
            except OSError as error:
                advice = "The answers are kept, and the same command writes them."
                raise UserError(f"Cannot write to {self._path}: {error.strerror}. {advice}") from error

    def _line(self, record: Record, answer: Generation) -> bytes:
        """Return the JSON line of a record with its answer. The columns of an earlier prediction are replaced."""
        values = {COLUMN: answer.text, CONFIDENCE: answer.confidence, CUT: not answer.finished}
        added = {name: values[name] for name in self._added}
        if answer.calls is not None:
            added[PREDICTED_CALLS] = [call.as_json() for call in answer.calls]
        details = {PROBABILITIES: answer.probabilities, FIELD_CONFIDENCE: answer.field_confidence}
        added |= {name: value for name, value in details.items() if value is not None}
        fields = _fields(record)
        stale = {PREDICTED_CALLS, *details, *self._added} - {COLUMN} if COLUMN in fields else set()
        kept = {name: value for name, value in fields.items() if name not in stale}
        return json_line(replace(record, fields=kept), self._path, **added).encode()

    def _columns(self, line: bytes) -> dict[str, Any] | None:
        """Return a line's columns, with those that we add blanked, or None if the line is no prediction."""
        try:
            fields = json.loads(line, parse_constant=str)
        except ValueError:
            return None
        blanks = dict.fromkeys(name for name in self._added if name != CUT)  # version 0.1.0 may not have written CUT
        if not (isinstance(fields, dict) and blanks.keys() <= fields.keys()):
            return None
        # Versions differ in whether they copy an input's columns of these names.
        return {name: value for name, value in fields.items() if name not in _PREDICTION_DETAILS} | blanks

    def _count_bytes(self, line: bytes) -> bool:
        """Count the bytes of a line that was read, and return False if it is blank."""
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
        "--choices": sampling.choices and asdict(sampling.choices),
    }


def _prompt_digest(row: Row) -> str:
    """Return a digest of a row's prompt. An image counts by its content, so moving its file changes nothing."""
    parts = [(turn.role, part) for turn in row.prompt for part in turn.parts]
    return fingerprint([(role, part.digest if isinstance(part, MediaFile) else astuple(part)) for role, part in parts])

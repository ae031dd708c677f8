"""The output of `predict`: written a batch at a time, continued after an interruption, and never overwritten."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from filelock import FileLock, Timeout

from vlm_finetune.data.index.reading import json_line
from vlm_finetune.data.sources import Record
from vlm_finetune.errors import UserError
from vlm_finetune.files import write_atomically
from vlm_finetune.terminal import warn

COLUMN = "prediction"


class PredictionFile:
    """Call `check_next` with each input record, then `continue_after`, then `append`."""

    def __init__(self, path: Path, job: str, existing: BinaryIO | None) -> None:
        self._path, self._job = path, job
        self._lines = (line for line in existing or () if self._count_bytes(line))
        self._done = self._read_bytes = self._kept_bytes = 0
        self._ends_its_line = True
        self._job_file = path.with_name(f".{path.name}.job")
        """Says which weights and settings answered, which the lines cannot."""

    @classmethod
    @contextmanager
    def opened(cls, path: Path, job: str) -> Iterator[Self]:
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
                existing = stack.enter_context(path.open("rb")) if path.exists() else None
            except Timeout as error:
                raise UserError(f"Another predict is writing to {path}. Choose another --output.") from error
            except OSError as error:
                raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from error
            yield cls(path, job, existing)

    def check_next(self, record: Record) -> None:
        """Compare the next line that is already there, if any, with the record that it should answer."""
        if (line := next(self._lines, None)) is None:
            return
        expected = json_line(record, self._path, **{COLUMN: ""}).encode()
        if _columns(line) == _columns(expected):
            self._done, self._kept_bytes, self._ends_its_line = self._done + 1, self._read_bytes, line.endswith(b"\n")
            return
        head = expected[: expected.rindex(f'"{COLUMN}"'.encode())]
        was_cut_short = not line.endswith(b"\n") and not _columns(line) and line[: len(head)] == head[: len(line)]
        if not was_cut_short:
            self._refuse(f"its row {self._done + 1} is not a prediction for {record.location}")

    def continue_after(self) -> int:
        """How many rows are answered already. Their predictions stay, with any corrections."""
        if next(self._lines, None) is not None:
            self._refuse("it has more rows than the dataset")
        if self._done and not self._job_file.exists():
            warn(f"Nothing says which model wrote {self._path}. Delete the file if it was another.")
        elif self._done and self._job_file.read_bytes() != self._job.encode():
            self._refuse("it was written with other weights, another --prompt or another --max-new-tokens")
        return self._done

    def append(self, answered: Sequence[tuple[Record, str]]) -> None:
        lines = "".join(json_line(record, self._path, **{COLUMN: text}) for record, text in answered).encode()
        write_atomically(self._job_file, self._job.encode())
        with self._path.open("ab") as file:
            file.truncate(self._kept_bytes)
            self._kept_bytes += file.write(lines if self._ends_its_line else b"\n" + lines)
        self._ends_its_line = True

    def _count_bytes(self, line: bytes) -> bool:
        """False for a blank line."""
        self._read_bytes += len(line)
        return bool(line.strip())

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"{self._path} exists and cannot be continued: {reason}. Delete it, or choose another --output."
        )


def _columns(line: bytes) -> dict[str, Any] | None:
    """With the prediction blanked. None for a line that has none."""
    try:
        fields = json.loads(line, parse_constant=str)
    except ValueError:
        return None
    return fields | {COLUMN: ""} if isinstance(fields, dict) and COLUMN in fields else None

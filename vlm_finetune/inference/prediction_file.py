"""The output of `predict`: written a batch at a time, continued after an interruption, and never overwritten."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from filelock import FileLock, Timeout

from vlm_finetune.config.section import PREDICTIONS
from vlm_finetune.data.index.reading import json_line
from vlm_finetune.data.row import ImageFile, Row
from vlm_finetune.data.sources import Record
from vlm_finetune.errors import UserError
from vlm_finetune.files import fingerprint, write_atomically
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.saved_runs.saved_run import SavedRun
from vlm_finetune.terminal import warn

COLUMN = "prediction"
_FIRST_RELEASE_JOB = ("weights", "--prompt", "--max-new-tokens")
"""Its job file holds one digest of these."""


class PredictionFile:
    """Call `check_next` with each input record, then `continue_after`, then `append`."""

    def __init__(self, path: Path, job: dict[str, Any], existing: BinaryIO | None) -> None:
        self._path, self._job = path, job
        self._lines = (line for line in existing or () if self._count_bytes(line))
        self._answered: list[tuple[str, str]] = []
        """For each line that is there, the place of its row and a digest of what the row asks now."""
        self._read_bytes = self._kept_bytes = 0
        self._ends_its_line = True
        self._job_file = path.with_name(f".{path.name}.job")
        """What the lines cannot say: first the weights and settings that answered, then a digest of each prompt."""
        self._saved_prompts: list[str] = []
        self._is_appending = False

    @classmethod
    @contextmanager
    def opened(cls, path: Path, job: dict[str, Any]) -> Iterator[Self]:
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

    def check_next(self, record: Record, row: Row) -> None:
        """Compare the next line that is already there, if any, with the record that it should answer."""
        if (line := next(self._lines, None)) is None:
            return
        if not self._answered:
            self._saved_prompts = self._checked_job()
        expected = json_line(record, self._path, **{COLUMN: ""}).encode()
        if _columns(line) == _columns(expected):
            self._answered.append((record.location, _prompt_digest(row)))
            self._kept_bytes, self._ends_its_line = self._read_bytes, line.endswith(b"\n")
            return
        head = expected[: expected.rindex(f'"{COLUMN}"'.encode())]
        was_cut_short = not line.endswith(b"\n") and not _columns(line) and line[: len(head)] == head[: len(line)]
        if not was_cut_short:
            self._refuse(f"its row {len(self._answered) + 1} is not a prediction for {record.location}")

    def continue_after(self) -> int:
        """How many rows are answered already. Their predictions stay, with any corrections."""
        if next(self._lines, None) is not None:
            self._refuse("it has more rows than the dataset")
        if self._answered and not self._saved_prompts:
            warn(f"Nothing says which model and images {self._path} was written with. Delete it if they were others.")
        for (location, now), before in zip(self._answered, self._saved_prompts, strict=False):
            if now != before:
                self._refuse(f"the image or the question of {location} has changed since it was answered")
        return len(self._answered)

    def _checked_job(self) -> list[str]:
        """Refuses other weights or settings. Returns the digests of the prompts, where they were recorded."""
        if not self._job_file.exists():
            return []
        head, *prompts = self._job_file.read_text(errors="replace").split("\n")
        if head == fingerprint(*(self._job[label] for label in _FIRST_RELEASE_JOB)):
            return []
        try:
            saved = dict(json.loads(head))
        except (ValueError, TypeError):
            self._refuse("it was written with other weights, another --prompt or another --max-new-tokens")
        for label, value in self._job.items():
            if label in saved and saved[label] != fingerprint(value):
                self._refuse("it was written with " + ("other weights" if label == "weights" else f"another {label}"))
        return prompts

    def append(self, rows: Sequence[tuple[Record, Row]], answers: Sequence[str]) -> None:
        answered = zip(rows, answers, strict=True)
        lines = "".join(json_line(record, self._path, **{COLUMN: text}) for (record, _), text in answered).encode()
        if not self._is_appending:
            head = json.dumps({label: fingerprint(value) for label, value in self._job.items()})
            write_atomically(self._job_file, "\n".join([head, *(digest for _, digest in self._answered)]).encode())
        with self._job_file.open("a") as job:  # first, so that a kill leaves no answer without its digest
            job.writelines(f"\n{_prompt_digest(row)}" for _, row in rows)
        with self._path.open("ab") as file:
            file.truncate(self._kept_bytes)
            self._kept_bytes += file.write(lines if self._ends_its_line else b"\n" + lines)
        self._ends_its_line = self._is_appending = True

    def _count_bytes(self, line: bytes) -> bool:
        """False for a blank line."""
        self._read_bytes += len(line)
        return bool(line.strip())

    def _refuse(self, reason: str) -> NoReturn:
        raise UserError(
            f"{self._path} exists and cannot be continued: {reason}. Delete it, or choose another --output."
        )


def prediction_job(run: SavedRun, limit: int) -> dict[str, Any]:
    """All that decides the answers, apart from the rows."""
    settings = replace(run.settings, evaluation=replace(run.settings.evaluation, max_new_tokens=limit))
    folder = run.result if run.step is None else run.folder.checkpoint(run.step)
    return {
        "weights": _digests(folder.glob("*.safetensors")),
        "--model": weights_signature(run.spec),
        "processor or config": [run.spec.processor.chat_template, _digests(run.result.glob("*config.json"))],
        **settings.affecting(PREDICTIONS),
    }


def _digests(paths: Iterable[Path]) -> list[str]:
    digests = []
    for path in sorted(paths):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _prompt_digest(row: Row) -> str:
    """Images count by content, wherever they lie."""
    parts = [(turn.role, part) for turn in row.prompt for part in turn.parts]
    return fingerprint([(role, part.digest if isinstance(part, ImageFile) else astuple(part)) for role, part in parts])


def _columns(line: bytes) -> dict[str, Any] | None:
    """With the prediction blanked. None for a line that has none."""
    try:
        fields = json.loads(line, parse_constant=str)
    except ValueError:
        return None
    return fields | {COLUMN: ""} if isinstance(fields, dict) and COLUMN in fields else None

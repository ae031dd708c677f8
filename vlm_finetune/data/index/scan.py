"""Scans a dataset: reads it once, counts the tokens of each row, and writes the result as an index in the cache.

The main process reads the records and turns them into rows. Worker processes find the images and tokenize the rows.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TextIO

from filelock import FileLock

from vlm_finetune import __version__
from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.section import INDEX
from vlm_finetune.data.column_names import chosen_names
from vlm_finetune.data.encoding.branches import UNFORKED, Fork, fit_pair, fit_prompt
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.truncation import Fitted, fit, require_answer
from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.entries import Entry, identity_of, write_index
from vlm_finetune.data.index.image_finder import MediaFinder, find_images
from vlm_finetune.data.index.parallel import map_in_order
from vlm_finetune.data.index.previous import PreviousIndex
from vlm_finetune.data.index.reading import Reader, open_finder
from vlm_finetune.data.index.recognition import Recognition
from vlm_finetune.data.index.row_index import INDEX_VERSION, RowIndex
from vlm_finetune.data.layouts.requirements import RowRequirements
from vlm_finetune.data.layouts.unsupported_keys import refusal
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.data.sources import Record
from vlm_finetune.data.sources.base import file_stamp
from vlm_finetune.utils.cache import INDEXES, trim
from vlm_finetune.utils.files import fingerprint, staged_folder
from vlm_finetune.utils.terminal import ProgressBar

# A task is sent to a worker when it reaches either of these sizes.
TASK_ROWS = 256
TASK_BYTES = 4 * 10**6


def scan(reader: Reader, encoder: RowEncoder, cache: Path, cache_gb: float | None = None) -> RowIndex:
    """Return the index of the reader's dataset, and build it first if the cache has no current one.

    If several processes ask for the same index, one builds it and the others wait.
    """
    settings = reader.settings
    limit = settings.max_length or encoder.spec.context_length
    folder = cache / INDEXES / index_key(reader, encoder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    index = RowIndex.leased(folder)
    # With --skip-bad-rows the scan decodes every image, so that the skipped rows do not depend on the run's length.
    with open_finder(reader, cache, decodes=settings.skip_bad_rows) as finder, FileLock(folder.with_suffix(".lock")):
        if not _is_current(folder, reader):
            keeps_reasoning = "think" not in chosen_names(settings.ignore_keys) and not encoder.spec.is_seq2seq
            finder.previous = _previous_index(folder)
            scanner = Scanner(encoder, finder, limit, settings.truncate, reader.purpose, keeps_reasoning)
            scanner.refuses_unknown = encoder.spec.is_seq2seq and settings.reading_version > 1
            _build(folder, reader, scanner)
            trim(cache, cache_gb)
    encoder.meets_clips |= index.summary["has_clips"]
    return index


def index_key(reader: Reader, encoder: RowEncoder) -> str:
    """Return the name of the index's folder in the cache, as `SETTINGS-DATA`.

    The first half stays the same when the data changes, so a new scan can find the previous index by it.
    """
    reading = [
        encoder.spec.context_length,
        reader.given_root,
        reader.settings.affecting(INDEX),
        astuple(reader.purpose),
    ]
    tokenizer = encoder.spec.token_fingerprint()
    settings_key = fingerprint(INDEX_VERSION, __version__, reader.source.name, reading, tokenizer)
    return f"{settings_key}-{fingerprint(reader.source.identity)}"


def index_rows(rows: Iterable[Row], encoder: RowEncoder, settings: DataSettings, kind: str, folder: Path) -> RowIndex:
    """Tokenize rows of another index with this encoder, and write them as a small index into an empty folder.

    This is for estimates with other model settings. `kind` is the objective's `row_kind`. Bad rows are left out.
    """
    limit = settings.max_length or encoder.spec.context_length
    entries = []
    for row in rows:
        with suppress(BadRow):
            fitted, fork = _fit(row, encoder, limit, settings.truncate, kind)
            entries.append(Entry.from_encoded(*fitted, fork))
    (folder / "summary.json").write_text(json.dumps(write_index(folder, entries)))
    return RowIndex(folder)


def _fit(row: Row, encoder: RowEncoder, limit: int | None, truncate: bool, kind: str) -> tuple[Fitted, Fork]:
    """Encode a row as training will, and truncate it if that is needed and allowed."""
    if row.rejected:
        return fit_pair(row, encoder, limit, truncate)
    if kind == "prompt":
        return fit_prompt(row, encoder, limit, truncate)
    return fit(row, encoder, limit, truncate), UNFORKED


class _ReadRow(NamedTuple):
    """Represents a row as its layout read it, before its images are found."""

    location: str
    image_root: Path | None
    row: Row | BadRow
    group: str | None
    """The row's value in --group-column."""


@dataclass
class _Task:
    """Contains the rows that one worker process gets at a time."""

    rows: list[_ReadRow] = field(default_factory=list)
    record_count: int = 0
    """The number of records that the rows came from, for the progress bar."""


@dataclass
class Scanner:
    """Turns rows into entries of the index. This is the part of the scan that runs on all cores."""

    encoder: RowEncoder
    finder: MediaFinder
    limit: int | None
    """The most tokens that a row may have."""
    truncate: bool
    requirements: RowRequirements
    keeps_reasoning: bool
    """Whether it is an error when the chat template drops the `<think>` block of an answer."""
    refuses_unknown: bool = False
    """Whether it is an error when an answer needs the token `<unk>`, as `{` does in T5."""

    def __call__(self, task: _Task) -> tuple[int, list[Entry | Problem], str]:
        """Return the task's number of records, an entry or a problem for each row, and its lines of stamps.jsonl."""
        entries: list[Entry | Problem] = []
        for read_row in task.rows:
            try:
                entries.append(self._entry(read_row))
            except BadRow as problem:
                entries.append(Problem(read_row.location, str(problem)))
        stamps = "".join(stamp + "\n" for stamp in self.finder.stamps)
        self.finder.stamps.clear()
        return task.record_count, entries, stamps

    def _entry(self, read_row: _ReadRow) -> Entry:
        """Find the row's images and count its tokens. Raise `BadRow` if the row cannot be used."""
        if isinstance(read_row.row, Row) and self.requirements.needs_answer:
            self._require_trainable_answer(read_row.row)
        row = find_images(Record(read_row.location, {}, read_row.image_root), read_row.row, self.finder)
        row = replace(self.encoder.boxes.written(row), group=read_row.group)
        known = self.finder.previous.token_counts(identity_of(row)) if self.finder.previous else None
        return Entry.from_counts(row, known) if known else self._tokenize(row)

    def _require_trainable_answer(self, row: Row) -> None:
        """Raise `BadRow` unless the row has an answer that this model can be trained on."""
        require_answer(row.turns)
        reasoning = row.turns[-1].reasoning
        if reasoning and self.encoder.spec.is_seq2seq:
            raise refusal(f"the model has no place for {reasoning.key}", reasoning.key)

    def _tokenize(self, row: Row) -> Entry:
        """Return the entry of a row whose token counts are not known from a previous scan."""
        kind = self.requirements.row_kind
        fitted, fork = _fit(row, self.encoder, self.limit, self.truncate, kind)
        if self.keeps_reasoning and row.rejected:
            for side in fitted.row.sides:
                if any("</think>" in turn.text for turn in side.turns):
                    self.encoder.chat.refuse_lost_reasoning(side.turns, self.encoder.encode(side).text)
        elif self.keeps_reasoning and kind != "prompt":
            self.encoder.chat.refuse_lost_reasoning(fitted.row.turns, fitted.encoded.text)
        if self.refuses_unknown and self.encoder.spec.tokenizer.unk_token_id in fitted.encoded.labels()[1]:
            raise BadRow("its answer has characters that the model's vocabulary lacks. Choose another --model.")
        return Entry.from_encoded(*fitted, fork)


def _is_current(folder: Path, reader: Reader) -> bool:
    """Return whether the folder has a complete index, and no file that the index names has changed since."""
    try:
        summary = RowIndex(folder).summary
        if summary["bad_rows"] and not reader.settings.skip_bad_rows:
            return False  # A download that failed may work this time.
        if summary["image_roots"] and summary["guessed_root"] != str(reader.image_root):
            return False
        with (folder / "stamps.jsonl").open() as lines:
            stamps = (json.loads(line.partition("\t")[0]) for line in lines)
            return all(file_stamp(Path(path)) == stamp for path, stamp, _ in stamps)
    except (OSError, ValueError):
        return False


def _previous_index(folder: Path) -> PreviousIndex | None:
    """Return the newest index of the same dataset with the same settings, or None if the cache has none."""
    settings_key = folder.name.partition("-")[0]
    try:
        newest = max(folder.parent.glob(f"{settings_key}-*/summary.json"), key=lambda path: path.stat().st_mtime_ns)
        return PreviousIndex(RowIndex.leased(newest.parent))
    except (OSError, ValueError, EOFError):  # There is none, or it has just been evicted.
        return None


def _build(folder: Path, reader: Reader, scanner: Scanner) -> None:
    """Write a new index. The folder gets its name only when all its files are complete."""
    recognition = Recognition(reader, scanner.finder.fresh())
    with staged_folder(folder) as staged, (staged / "stamps.jsonl").open("w") as stamps:
        summary = write_index(staged, _entries(reader, scanner, recognition, stamps))
        summary |= recognition.summary()
        summary["guessed_root"] = str(reader.image_root) if summary["image_roots"] else None
        (staged / "summary.json").write_text(json.dumps(summary))
        if scanner.finder.previous:
            scanner.finder.previous.copy_decoded_images(staged)
            scanner.finder.previous = None  # Windows cannot replace a folder whose files are open.


def _entries(reader: Reader, scanner: Scanner, recognition: Recognition, stamps: TextIO) -> Iterator[Entry | Problem]:
    """Yield an entry or a problem for each row, in order, and write the stamps of the files that the rows name."""
    with ProgressBar("Reading rows", reader.source.count()) as bar:
        for record_count, entries, new_stamps in map_in_order(scanner, _tasks(reader, recognition)):
            stamps.write(new_stamps)
            yield from entries
            bar.advance(record_count)


def _tasks(reader: Reader, recognition: Recognition) -> Iterator[_Task]:
    """Read all records with the layouts, and yield their rows in tasks of a limited size."""
    task, size = _Task(), 0
    for whole_record in reader.source.records():
        task.record_count += 1
        for record, reading in reader.entries(whole_record):
            recognition.see(record, reading)
            row = reading if isinstance(reading, BadRow) else reading.row
            task.rows.append(_ReadRow(record.location, record.image_root, row, reader.group_of(record)))
            if isinstance(row, Row):
                size += sum(len(image.source or "") for image in row.references)
                size += sum(len(turn.text) for turn in row.turns)
        if len(task.rows) >= TASK_ROWS or size >= TASK_BYTES:
            yield task
            task, size = _Task(), 0
    if task.record_count:
        yield task

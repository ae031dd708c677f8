"""Reads a source once into an index, on all cores, and lists its bad rows."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

from vlm_finetune import __version__
from vlm_finetune.config.section import INDEX
from vlm_finetune.data.column_names import chosen_names
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.plain_rows import plain_turns
from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.index.forms import Forms
from vlm_finetune.data.index.parallel import map_in_order
from vlm_finetune.data.index.previous import PreviousIndex
from vlm_finetune.data.index.reader import Reader
from vlm_finetune.data.index.reading import open_finder
from vlm_finetune.data.index.recognition import Recognition
from vlm_finetune.data.index.row_index import INDEX_VERSION, Entry, RowIndex, write_index
from vlm_finetune.data.index.scanner import Scanner, Task
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import file_stamp
from vlm_finetune.utils.cache import INDEXES, trim
from vlm_finetune.utils.files import fingerprint, staged_folder
from vlm_finetune.utils.terminal import ProgressBar

TASK_ROWS = 256
TASK_BYTES = 4 * 10**6


def scan(reader: Reader, encoder: RowEncoder, cache: Path, cache_gb: float | None = None) -> RowIndex:
    """The source's index. Of several processes, one builds it and the others wait for it."""
    settings = reader.settings
    limit = settings.max_length or encoder.spec.context_length
    folder = cache / INDEXES / index_key(reader, encoder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    index = RowIndex.held(folder)
    # Which rows are skipped must not depend on how long the run is, so all their images are decoded.
    with open_finder(reader, cache, decodes=settings.skip_bad_rows) as finder, FileLock(folder.with_suffix(".lock")):
        if not _is_current(folder, reader):
            keeps_reasoning = "think" not in chosen_names(settings.ignore_keys) and not encoder.spec.is_seq2seq
            finder.earlier = _earlier(folder)
            _build(folder, reader, Scanner(encoder, finder, limit, settings.truncate, reader.purpose, keeps_reasoning))
            trim(cache, cache_gb)
    encoder.meets_clips |= index.summary["has_clips"]
    return index


def index_key(reader: Reader, encoder: RowEncoder) -> str:
    """Its first half stays the same when the data changes."""
    reading = [
        encoder.spec.context_length,
        reader.given_root,
        reader.settings.affecting(INDEX),
        astuple(reader.purpose),
    ]
    lasting = fingerprint(INDEX_VERSION, __version__, reader.source.name, reading, encoder.spec.token_fingerprint())
    return f"{lasting}-{fingerprint(reader.source.identity)}"


def _is_current(folder: Path, reader: Reader) -> bool:
    try:
        summary = RowIndex(folder).summary
        if summary["bad_rows"] and not reader.settings.skip_bad_rows:
            return False  # a download may work this time
        if summary["image_roots"] and summary["guessed_root"] != str(reader.image_root):
            return False
        with (folder / "stamps.jsonl").open() as lines:
            stamps = (json.loads(line.partition("\t")[0]) for line in lines)
            return all(file_stamp(Path(path)) == stamp for path, stamp, _ in stamps)
    except (OSError, ValueError):
        return False


def _earlier(folder: Path) -> PreviousIndex | None:
    with suppress(OSError, ValueError, EOFError):  # there is none, or it has just been evicted
        summaries = folder.parent.glob(f"{folder.name.partition('-')[0]}-*/summary.json")
        return PreviousIndex(RowIndex.held(max(summaries, key=lambda path: path.stat().st_mtime_ns).parent))
    return None


def _build(folder: Path, reader: Reader, scanner: Scanner) -> None:
    recognition = Recognition(reader)
    with staged_folder(folder) as staged, (staged / "stamps.jsonl").open("w") as stamps:
        summary = write_index(staged, _entries(reader, scanner, recognition, stamps)) | recognition.summary()
        summary["guessed_root"] = str(reader.image_root) if summary["image_roots"] else None
        (staged / "summary.json").write_text(json.dumps(summary))
        if scanner.finder.earlier:
            scanner.finder.earlier.pass_on_decoded(staged)
            scanner.finder.earlier = None  # Windows cannot replace a folder whose files are open


def _entries(reader: Reader, scanner: Scanner, recognition: Recognition, stamps: TextIO) -> Iterator[Entry | Problem]:
    with ProgressBar("Reading rows", reader.source.count()) as bar:
        for records, entries, seen in map_in_order(scanner, _tasks(reader, recognition)):
            stamps.write(seen)
            yield from entries
            bar.advance(records)


def _tasks(reader: Reader, recognition: Recognition) -> Iterator[Task]:
    task, size = Task([]), 0
    forms = Forms(reader) if reader.purpose.objective == "sft" else None
    for whole in reader.source.records():
        task.records += 1
        if formed := forms and forms.read(whole):
            form, turns = formed
            recognition.see_again(form.reading)
            task.rows.append((whole.location, form.image_root, turns, reader.group_of(whole)))
            size += sum([len(part) for _, parts, _ in turns for part in parts])
        for record, reading in () if formed else reader.entries(whole):
            recognition.see(record, reading)
            row: Any = reading
            if not isinstance(reading, BadRow):
                row = (forms and plain_turns(reading.row)) or reading.row
                size += sum(len(image.source or "") for image in reading.row.references)
                size += sum(len(turn.text) for turn in reading.row.turns)
            task.rows.append((record.location, record.image_root, row, reader.group_of(record)))
        if len(task.rows) >= TASK_ROWS or size >= TASK_BYTES:
            yield task
            task, size = Task([]), 0
    if task.records:
        yield task

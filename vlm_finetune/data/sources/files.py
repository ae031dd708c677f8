"""Opens one data file, or several files that are shards of one table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.sources import label_studio, vqa
from vlm_finetune.data.sources.arrow import count_parquet, read_parquet
from vlm_finetune.data.sources.base import Record, Source, file_stamp
from vlm_finetune.data.sources.delimited import read_delimited
from vlm_finetune.data.sources.json_files import read_json
from vlm_finetune.data.sources.txt import read_txt
from vlm_finetune.data.sources.webdataset import is_shard, open_shards
from vlm_finetune.utils.errors import UserError

TABLES = {
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    ".parquet": "Parquet",
}
_KINDS = TABLES | {".txt": "text", "": "JSON Lines"}


def open_files(
    paths: Sequence[Path], settings: DataSettings, suffix: str | None = None, features: dict[str, Any] | None = None
) -> Source:
    """Open data files of one format as a source. `suffix` names the format where the files' names do not.

    `features` are the column types that a dataset card declares, for Parquet files.
    """
    first = paths[0]
    if is_shard(first):
        return open_shards(paths, settings)
    suffix = first.suffix.lower() if suffix is None else suffix
    if suffix not in _KINDS:
        advice = "Save it as 'CSV UTF-8'." if suffix in (".xlsx", ".xls", ".ods") else "Convert or unpack it."
        raise UserError(f"Cannot read {first}: a data file ends in {', '.join([*TABLES, '.txt', '.tar'])}. {advice}")

    def read(path: Path) -> Iterator[Record]:
        if suffix == ".parquet":
            return read_parquet(path, features)
        if suffix in (".csv", ".tsv"):
            return read_delimited(path, settings)
        return read_txt(path, settings) if suffix == ".txt" else map(from_task, read_json(path, settings))

    def from_task(record: Record) -> Record:
        """Flatten a record that is a Label Studio task. Return any other record unchanged."""
        if isinstance(record.fields, dict) and label_studio.is_task(record.fields):
            return Record(record.location, label_studio.task_fields(record.fields, settings))
        return record

    pair = vqa.pair_of(first) if len(paths) == 1 else None

    def records() -> Iterator[Record]:
        found = vqa.joined(first, pair, read) if pair else (record for path in paths for record in read(path))
        return found if suffix == ".parquet" else _without_blank_rows(found)

    name = str(first) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    identity = [[str(path), str(path.resolve()), file_stamp(path)] for path in (*paths, *(pair or ()))]
    count = sum(map(count_parquet, paths)) if suffix == ".parquet" and not pair else None
    reads = tuple(f"*{kind}" for kind in (*TABLES, suffix or ".json"))
    return Source(name, _KINDS[suffix], records, _image_roots(first.absolute()), identity, count, reads=reads)


def _without_blank_rows(records: Iterator[Record]) -> Iterator[Record]:
    """Yield the records that have a value, each with the number of blank rows just before it."""
    blank_rows = 0
    for record in records:
        if _is_empty(record):
            blank_rows += 1
        else:
            yield replace(record, skipped_before=blank_rows) if blank_rows else record
            blank_rows = 0


def _is_empty(record: Record) -> bool:
    return isinstance(record.fields, dict) and all(
        value is None or (isinstance(value, str) and not value.strip()) for value in record.fields.values()
    )


def _image_roots(path: Path) -> tuple[Path, ...]:
    """Return the folders where a data file's relative image paths may start, the most likely first.

    For example, the images of `annotations/captions_train2017.json` may be in `images/`, `train2017/` or
    `images/train2017/`.
    """
    *words, last = re.split(r"[_.-]", path.stem)
    splits = [word for word in words if re.fullmatch(r"(train|val|test)\d{4}", word)]
    folder, names = path.parent, dict.fromkeys([path.stem, last, *splits])
    below = ["images", *names, f"{path.stem}_images", *(f"images/{name}" for name in names)]
    above = path.resolve().parents[1:3] if not path.is_symlink() else path.parents[1:3]
    return folder, *(folder / name for name in below), *above, *(top / name for top in above[:1] for name in below)

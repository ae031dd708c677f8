"""Reads Parquet files, and datasets that the `datasets` library has loaded. Images stay undecoded bytes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.base import Record, Source, file_stamp
from vlm_finetune.utils.errors import UserError, first_line

BATCH_ROWS = 32


def read_parquet(path: Path, declared: dict[str, Any] | None = None) -> Iterator[Record]:
    """Yield the records of a Parquet file, a few at a time. `declared` has column types from a dataset card."""
    import datasets
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            features.update(datasets.Features.from_dict(declared or {}))
            yield from _records(str(path), file.iter_batches(BATCH_ROWS, use_threads=False), features)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def count_parquet(path: Path) -> int:
    """Return the number of rows in a Parquet file, from its metadata."""
    import pyarrow
    from pyarrow import parquet

    try:
        return int(parquet.read_metadata(path).num_rows)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def dataset_source(dataset: Any, name: str, kind: str, root: Path, split: str | None) -> Source:
    """Return a source that reads the Arrow table of a `datasets.Dataset`."""
    table = dataset.with_format("arrow")
    files = [(file["filename"], file_stamp(Path(file["filename"]))) for file in dataset.cache_files]

    def records() -> Iterator[Record]:
        return _records(name, table.iter(batch_size=BATCH_ROWS), dataset.features)

    return Source(name, kind, records, (root, root.parent), [name, files], len(dataset), split)


def _records(name: str, batches: Iterable[Any], features: Any) -> Iterator[Record]:
    """Yield a record for each row of these Arrow batches."""
    rows = (fields for batch in batches for fields in batch.to_pylist())
    for number, fields in enumerate(rows, 1):
        try:
            yield Record(f"{name} row {number}", _as_written(fields, features))
        except BadRow as problem:
            yield Record(f"{name} row {number}", problem)


def _as_written(value: Any, feature: Any) -> Any:
    """Return a value as its author wrote it. The column's type may have made a class name a number, or JSON text."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {name: _as_written(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_written(item, getattr(feature, "feature", None)) for item in value]
    kind = type(feature).__name__
    if kind == "ClassLabel":
        return feature.names[value] if 0 <= value < len(feature.names) else None
    if kind == "Json" and isinstance(value, str):
        return exact_json.parse(value)
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return float(str(np.float32(value)))  # 1.1, not 1.100000023841858
    return value

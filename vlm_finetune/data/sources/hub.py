"""Datasets on the Hub, and local folders laid out like one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_finetune.data.sources.base import Record, Source, file_stamp
from vlm_finetune.errors import UserError, first_line


def open_hub(name: str, config: str | None, revision: str | None, split: str) -> Source:
    import datasets

    try:
        dataset = datasets.load_dataset(name, config, split=split, revision=revision)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"Cannot load the dataset {name}: {first_line(error)}\n"
            "--dataset takes a file, a folder or a Hub id; for a private dataset, run `hf auth login` first."
        ) from error
    table = dataset.with_format("arrow")  # undecoded, so that an image is its file's bytes

    def records() -> Iterator[Record]:
        rows = (fields for batch in table.iter(batch_size=64) for fields in batch.to_pylist())
        for number, fields in enumerate(rows, 1):
            yield Record(f"{name} {split} row {number}", fields)

    files: list[Any] = [(file["filename"], file_stamp(Path(file["filename"]))) for file in dataset.cache_files]
    root = Path(name).absolute() if Path(name).is_dir() else Path.cwd()
    return Source(f"{name} ({split})", records, len(dataset), root, [name, config, split, files])

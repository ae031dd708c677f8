"""Opens a dataset, which may be a file, a folder or a Hub id, as a `Source` of records."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.demo import BUILTINS, builtin_file
from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES
from vlm_finetune.data.sources.base import Record, Source, sliced
from vlm_finetune.data.sources.files import TABLES, open_files
from vlm_finetune.data.sources.folders import open_folder
from vlm_finetune.data.sources.hub import open_hub
from vlm_finetune.data.sources.webdataset import is_shard, require_shards
from vlm_finetune.data.sources.yolo import YAML_SUFFIXES, open_yaml
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.kept_rows import images_folder, kept_name, with_image_paths

__all__ = ["BUILTINS", "Record", "Source", "open_source"]

PARCELS = "builtin:parcels"


def open_source(name: str, split: str | None, settings: DataSettings, cache: Path) -> Source:
    """Open a dataset, with `data.transform` applied to its records.

    With no `split`, take its validation rows, or else its test rows, or else all its rows.
    """
    open_rows = _open_dataset if kept_name(name) is None else _open_python_rows
    source = open_rows(name, split, settings, cache)
    if settings.transform is None:
        return source
    from vlm_finetune.data.sources.transform import transformed  # it imports pandas, which nothing else here needs

    return transformed(source, settings.transform, name, cache)


def _open_python_rows(name: str, split: str | None, settings: DataSettings, cache: Path) -> Source:
    """Open rows that were given in Python, from their copy in the cache or in a run folder."""
    if not Path(name).expanduser().exists():
        raise UserError(
            f"The rows that were given in Python are no longer at {name}. Pass the same rows again, as `dataset`."
        )
    source, images = _open_dataset(name, split, settings, cache), images_folder(name)

    def records() -> Iterator[Record]:
        return (replace(record, fields=with_image_paths(record.fields, images)) for record in source.records())

    return replace(source, records=records)


def _open_dataset(name: str, split: str | None, settings: DataSettings, cache: Path) -> Source:
    """Choose the reader that fits the dataset's name and files, and open the dataset with it."""
    path = builtin_file(name, cache) if name in BUILTINS else Path(name).expanduser()
    is_eval_dataset = name == settings.eval_dataset != settings.dataset
    config = settings.eval_config if is_eval_dataset else settings.config
    revision = settings.revision if name == settings.dataset else None
    try:
        if path.is_file():
            if path.name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
                raise UserError(f"{name} is one image or video. --dataset takes its folder, or a file of rows.")
            if path.suffix.lower() in YAML_SUFFIXES:
                return open_yaml(path, split, settings)
            return sliced(open_files([path], settings), split)
        if path.is_dir() and not (config and name == settings.dataset) and not _declares_subsets(path):
            return open_folder(path, split, settings)
        if path.is_dir():
            source = open_hub(str(path), config, None, split, settings, cache)
            return replace(source, image_roots=(*source.image_roots, path.absolute()))
        if is_shard(path) and not path.exists():
            return sliced(open_files(require_shards(path), settings), split)
    except OSError as error:
        raise UserError(f"Cannot read the dataset {name}: {error.strerror}.") from error
    if path.exists():
        raise UserError(f"The dataset {name} is a pipe or a device, and is read more than once. Save it as a file.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or name.lower().endswith((*TABLES, ".txt", "/")):
        raise UserError(f"The dataset {name} does not exist. --dataset takes a file, a folder or a Hub id.")
    return open_hub(name, config, revision, split, settings, cache)


def _declares_subsets(folder: Path) -> bool:
    """Return whether the folder has a README.md that lists subsets, as a dataset card on the Hub does."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()

"""Opens a dataset from the Hugging Face Hub, or a local folder that is laid out like one."""

import json
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.media.images import is_image_name
from vlm_finetune.data.media.videos import is_video_name
from vlm_finetune.data.row import map_leaves
from vlm_finetune.data.sources.arrow import dataset_source
from vlm_finetune.data.sources.base import Source, choose_split, file_stamp, sliced, split_name
from vlm_finetune.data.sources.files import TABLES, open_files
from vlm_finetune.data.sources.webdataset import open_shards
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import fingerprint, write_json
from vlm_finetune.utils.terminal import track

# `datasets` would change values in the text formats, such as 007 to 7, and would download every split.
_OWN_READERS = {"json": ".jsonl", "csv": ".csv", "parquet": ".parquet", "webdataset": ".tar"}
_DOWNLOADS_AT_A_TIME = 8


def open_hub(
    name: str, config: str | None, revision: str | None, split: str | None, settings: DataSettings, cache: Path
) -> Source:
    """Open one split of a dataset, and download it if necessary. Without a connection, take the last download."""
    import datasets

    note = cache / "datasets" / f"{fingerprint(name, config, revision, split and split.partition('[')[0])}.json"
    try:
        builder = datasets.load_dataset_builder(name, config, revision=revision)
        files = builder.config.data_files or {}
        if builder.name in _OWN_READERS and files and "+" not in (split or ""):
            chosen = choose_split(split, list(map(str, files)), name)
            return _open_fetched(_fetch(name, chosen, builder, settings, note), split, settings)
        if split is None or "+" not in split:
            available = list(map(str, files or builder.info.splits or ["train"]))
            chosen = choose_split(split, available, name)
            split = chosen if split is None else split.strip().replace(split_name(split), chosen, 1)
        private_cache = None
        if Path(name).is_dir():  # `datasets` would go on using its copy after the folder's files have changed
            stamps = [(path, file_stamp(Path(path))) for paths in files.values() for path in paths]
            private_cache = str(cache / "datasets" / fingerprint(stamps))
        dataset = datasets.load_dataset(name, config, split=split, revision=revision, cache_dir=private_cache)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        if isinstance(error, ConnectionError) and note.is_file():
            return _open_fetched(json.loads(note.read_bytes()), split, settings)
        raise UserError(f"Cannot load the dataset {name}: {_explain(error)}") from error
    root = Path(name).absolute() if Path(name).is_dir() else Path.cwd()
    return dataset_source(dataset, f"{name} ({split})", "Hub dataset", root, split)


def _fetch(name: str, split: str, builder: Any, settings: DataSettings, note: Path) -> dict[str, Any]:
    """Download a split's files and the images that they name. Return a description, and keep it in `note`."""
    import datasets

    urls, files = list(builder.config.data_files[split]), huggingface_hub.HfFileSystem()
    remote: list[Any] = [files.resolve_path(url) for url in urls if url.startswith("hf://")]
    commit = remote[0].revision if remote else None
    download = partial(huggingface_hub.hf_hub_download, name, repo_type="dataset", revision=commit)
    paths = [download(file.path_in_repo) for file in remote] or urls
    suffix = Path(urls[0]).suffix.lower()
    if builder.name in ("json", "csv") and suffix not in TABLES:
        paths = datasets.DownloadManager().extract(paths)
    fetched = {
        "name": f"{name} ({split})",
        "split": split,
        "paths": paths,
        "suffix": suffix if suffix in TABLES else _OWN_READERS[builder.name],
        "features": builder.info.features and builder.info.features.to_dict(),
    }
    if remote and not (
        note.is_file() and json.loads(note.read_bytes()) == fetched and all(map(file_stamp, map(Path, paths)))
    ):
        in_repository = huggingface_hub.list_repo_files(name, repo_type="dataset", revision=commit)
        named = sorted(set(_named_media(_open_fetched(fetched, None, settings), in_repository)))
        with ThreadPoolExecutor(_DOWNLOADS_AT_A_TIME) as threads:
            list(track(threads.map(download, named), "Downloading images", len(named)))
        with suppress(OSError):  # the scan reports a cache that cannot be written
            note.parent.mkdir(parents=True, exist_ok=True)
            write_json(note, fetched)
    return fetched


def _open_fetched(fetched: dict[str, Any], split: str | None, settings: DataSettings) -> Source:
    """Open downloaded files with this package's readers."""
    paths, suffix = list(map(Path, fetched["paths"])), fetched["suffix"]
    source = (
        open_shards(paths, settings) if suffix == ".tar" else open_files(paths, settings, suffix, fetched["features"])
    )
    return sliced(replace(source, name=fetched["name"], split=fetched["split"]), split)


def _named_media(source: Source, in_repository: list[str]) -> Iterator[str]:
    """Yield the repository's images and videos whose file name, with or without its suffix, stands in a record."""
    by_name: dict[str, list[str]] = defaultdict(list)
    for path in filter(lambda path: is_image_name(path) or is_video_name(path), in_repository):
        for key in {Path(path).name, Path(path).stem}:
            by_name[key].append(path)
    for record in source.records() if by_name else ():
        values: list[Any] = []
        map_leaves(record.fields, values.append)
        for value in (value.replace("\\", "/").partition("#page=")[0] for value in values if isinstance(value, str)):
            candidates = by_name.get(value.rpartition("/")[2], [])
            yield from [path for path in candidates if path.endswith(value.lstrip("./"))] or candidates


def _explain(error: Exception) -> str:
    """Return the cause of an error from `datasets`, with advice for the user."""
    if "Config name is missing" in str(error):
        return f"it has subsets. Pass --dataset-config. {str(error).splitlines()[1]}"
    if isinstance(error, ConnectionError):
        return f"{first_line(error)}\nRun the command once with a connection. After that, it works offline."
    return (
        f"{first_line(error)}\n"
        "--dataset takes a file, a folder or a Hub id; for a private dataset, run `hf auth login` first."
    )

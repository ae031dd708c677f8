"""Opens datasets on the Hugging Face Hub, and local folders whose README declares subsets in the Hub's way."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.sources.arrow import dataset_source
from vlm_finetune.data.sources.base import Source, choose_split, file_stamp, sliced, split_name
from vlm_finetune.data.sources.files import TABLES, open_files
from vlm_finetune.data.sources.webdataset import open_shards
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import fingerprint

# `datasets` would change the types of values in these formats, such as 007 to 7. So it only downloads such files.
_TEXT_BUILDERS = {"json": ".jsonl", "csv": ".csv"}


def open_hub(
    name: str, config: str | None, revision: str | None, split: str | None, settings: DataSettings, cache: Path
) -> Source:
    """Open a dataset through the `datasets` library, and download it if necessary."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, config, revision=revision)
        files = builder.config.data_files or {}
        if builder.name in (*_TEXT_BUILDERS, "webdataset") and files:
            chosen = choose_split(split, list(map(str, files)), name)
            return sliced(replace(_open_fetched(list(files[chosen]), builder.name, settings), split=chosen), split)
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
        raise UserError(f"Cannot load the dataset {name}: {_explain(error)}") from error
    root = Path(name).absolute() if Path(name).is_dir() else Path.cwd()
    return dataset_source(dataset, f"{name} ({split})", "Hub dataset", root, split)


def _open_fetched(urls: list[Any], builder: str, settings: DataSettings) -> Source:
    """Download a Hub dataset's JSON, CSV or tar files, and open them with this package's readers."""
    import datasets

    if builder == "webdataset":
        return open_shards([Path(path) for path in datasets.DownloadManager().download(urls)], settings)
    paths = [Path(path) for path in datasets.DownloadManager().download_and_extract(urls)]
    suffix = Path(urls[0]).suffix.lower()
    return open_files(paths, settings, suffix if suffix in TABLES else _TEXT_BUILDERS[builder])


def _explain(error: Exception) -> str:
    """Return the cause of an error from `datasets`, with advice for the user."""
    if "Config name is missing" in str(error):
        return f"it has subsets. Pass --dataset-config. {str(error).splitlines()[1]}"
    return (
        f"{first_line(error)}\n"
        "--dataset takes a file, a folder or a Hub id; for a private dataset, run `hf auth login` first."
    )

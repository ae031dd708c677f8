"""Works out what kind of dataset a folder contains, and which part of it a split means."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ignored_files
from vlm_finetune.data.media.images import IMAGE_SUFFIXES, is_dicom
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES
from vlm_finetune.data.sources.arrow import dataset_source
from vlm_finetune.data.sources.base import SPLIT_WORDS, Source, choose_split, sliced, split_name
from vlm_finetune.data.sources.files import TABLES, open_files
from vlm_finetune.data.sources.folder_splits import doubt_about_lists, split_lists, splits_by_folder
from vlm_finetune.data.sources.image_folder import ImageFolder, is_visible, list_files
from vlm_finetune.data.sources.labelled_images import KINDS_OF_FOLDER
from vlm_finetune.data.sources.txt import is_table
from vlm_finetune.data.sources.voc import open_voc
from vlm_finetune.data.sources.vqa import pair_of
from vlm_finetune.data.sources.webdataset import is_shard, shards_in
from vlm_finetune.data.sources.yolo import open_yolo
from vlm_finetune.data.unread_files import matches_any, unexplained_files
from vlm_finetune.utils.errors import UserError, first_line

_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset-metadata.json", "croissant.json")
_TABLE_PATTERNS = (
    *(("", "*"), ("data", "*")),
    *(("annotations", pattern) for pattern in ("captions*", "*.jsonl", "instances*")),
)


def open_folder(folder: Path, split: str | None, settings: DataSettings) -> Source:
    """Open a folder as a source: a saved dataset, data files, labelled boxes, or images alone."""
    if (folder / "dataset_dict.json").is_file() or _is_saved(folder):
        return sliced(_open_saved(folder, split), split)
    source = _open_split(folder, split, settings)
    if settings.reading_version < 2 or source.kind == "save_to_disk":
        return replace(source, doubt=None)
    word = split and SPLIT_WORDS.get(split_name(split).lower(), split_name(split))
    if word not in (None, "train") and not source.split and split_name(split or "") not in folder.resolve().name:
        raise UserError(f"{folder} has no splits, so its {split} rows would be all of its rows. Leave the split out.")
    if settings.folder_layout != "auto":
        return replace(source, doubt=None)
    files, explained = list_files(folder), [*source.reads, *ignored_files(settings)]
    lists = split_lists(name for name in files if not (source.split or matches_any(name, explained)))
    unexplained = doubt_about_lists(folder, lists) or unexplained_files(folder, files, explained)
    return replace(source, doubt=unexplained or source.doubt)


def _open_split(folder: Path, split: str | None, settings: DataSettings) -> Source:
    """Choose the folder's reader, and open the split with it."""
    tables = _tables(folder, settings) if settings.folder_layout in ("auto", "table") else []
    if settings.folder_layout == "auto" and not _has_rows(tables):
        boxes = _open_boxes(folder, split, settings)
        if boxes:
            return boxes
    splits = _split_files(tables) or ({} if _metadata(tables) else _split_folders(folder))
    named = [path for path in tables if split and path.stem == split_name(split)]
    if named and not any(path in members for members in splits.values() for path in named):
        splits[named[0].stem] = named
    if not splits:
        return sliced(_open_unsplit(folder, split, settings), split)
    chosen = choose_split(split, splits, str(folder))
    members = splits[chosen]
    source = (
        _open_unsplit(members[0], None, settings, is_one_split=True)
        if members[0].is_dir()
        else _open_tables(members, settings)
    )
    return sliced(replace(source, split=chosen), split)


def _has_rows(tables: list[Path]) -> bool:
    """Return whether any of these data files may contain rows."""
    return any(path.name != "notes.json" for path in tables)  # Label Studio writes this file beside YOLO labels


def _open_boxes(folder: Path, split: str | None, settings: DataSettings) -> Source | None:
    """Open a Pascal VOC or YOLO folder, or return None if the folder is something else.

    Data files and class folders come first, because box labels are often only an addition to them.
    """
    files = list_files(folder)
    if _metadata([Path(name) for name in files if name.lower().endswith(tuple(TABLES))]):
        return None
    parts = [paths[0] for paths in _split_folders(folder).values()]
    if any(_has_rows(_tables(part, settings)) for part in parts):
        return None
    if settings.layout != "objects" and all(_has_class_folders(part, settings) for part in parts or [folder]):
        return None
    files = [name for name in files if not matches_any(name, ignored_files(settings))]
    return open_voc(folder, files, split, settings) or open_yolo(folder, files, split, settings)


def _has_class_folders(folder: Path, settings: DataSettings) -> bool:
    """Return whether the images are sorted into one folder for each class, and have no captions."""
    found = ImageFolder(folder, settings)
    subfolders = {subfolder.lower() for name in found.images for subfolder in name.split("/")[:-1]}
    is_plain = subfolders.isdisjoint(KINDS_OF_FOLDER) and not splits_by_folder(found.images)
    return is_plain and found.has_classes() and not found.captions


def _open_unsplit(folder: Path, split: str | None, settings: DataSettings, is_one_split: bool = False) -> Source:
    """Open the folder of one split, or a folder whose own files and subfolders are not named after splits.

    In the second case, lists or deeper folders may still divide the images, and `split` then chooses among those.
    """
    if _is_saved(folder):
        return _open_saved(folder, None)
    layout, tables = settings.folder_layout, _tables(folder, settings)
    metadata = _metadata(tables)
    if layout in ("auto", "table") and metadata:
        return _open_tables(metadata, settings)
    images = ImageFolder(folder, settings)
    if layout == "auto":
        # Beside a data file, the .txt of a PDF or a clip is its text or its transcript, and not a caption.
        if images.captions and (images.has_stills or not tables):
            layout = "captions"
        elif tables:
            layout = "table"
    if layout == "table" and tables:
        return _open_tables(tables, settings)
    if layout == "auto":
        below = _metadata([folder / name for name in images.files if name.lower().endswith(tuple(TABLES))])
        if below:
            raise UserError(f"{folder} has its rows in folders below it, such as {below[0]}. Pass one, or join them.")
        layout = "classes" if images.has_classes() else "images"
        texts = [folder / name for name in images.files if "/" not in name and name.lower().endswith(".txt")]
        labels = [path for path in texts if is_table(path, settings)] if layout == "images" else []
        if labels:
            return _open_tables(labels, settings)
    if layout == "table" or not images.images:
        wanted = "no data file" if layout == "table" else "no images and no data file"
        hint = " It has DICOM files, which are not read. Save them as PNG." if _has_dicom(images) else ""
        raise UserError(f"The folder {folder} contains {wanted} ({', '.join(TABLES)}).{hint}")
    return images.source(layout) if is_one_split or layout == "images" else images.split_source(layout, split)


def _has_dicom(images: ImageFolder) -> bool:
    """Return whether one of the first files is DICOM, whose names often have no ending."""
    for name in images.files[:10]:
        with suppress(OSError), (images.folder / name).open("rb") as file:
            if is_dicom(file.read(999)):
                return True
    return False


def _open_tables(paths: list[Path], settings: DataSettings) -> Source:
    """Open data files as one source. Raise UserError unless they are a VQA pair or shards of one table."""
    pair = pair_of(paths[0]) if len(paths) == 2 else None
    if pair and set(pair) == set(paths):
        return open_files(pair[:1], settings)
    if not is_shard(paths[0]) and len({re.sub(r"\d+(-of-\d+(-[0-9a-f]+)?)?", "0", str(path)) for path in paths}) > 1:
        names = ", ".join(str(path) for path in paths[:6])
        raise UserError(f"Several files could contain the rows: {names}. Pass the one that you mean.")
    return open_files(paths, settings)


def _tables(folder: Path, settings: DataSettings) -> list[Path]:
    """Return a folder's data files: those at its top, or else those where the Hub or COCO keeps them."""
    for subfolder, pattern in _TABLE_PATTERNS:
        paths = [
            path
            for path in (folder / subfolder).glob(pattern)
            if path.suffix.lower() in TABLES and is_visible(path.name) and path.is_file()
            if not matches_any(path.relative_to(folder).as_posix(), [*_NOT_ROWS, *ignored_files(settings)])
        ]
        if paths:
            return shards_in(folder, paths) or sorted(paths)
    return shards_in(folder, [])


def _metadata(tables: list[Path]) -> list[Path]:
    """Return the files named `metadata`, which list the images of a Hugging Face image folder."""
    return [path for path in tables if path.stem.lower() == "metadata"]


def _split_files(tables: list[Path]) -> dict[str, list[Path]]:
    """Group data files by the split that their names mention."""
    splits: dict[str, list[Path]] = {}
    for path in tables:
        word = next((word for word in re.findall("[a-z]+", path.stem.lower()) if word in SPLIT_WORDS), None)
        if word:
            splits.setdefault(word, []).append(path)
    # If there is a train.jsonl, it alone is the split, and train_old.jsonl is not part of it.
    return {word: [path for path in paths if path.stem.lower() == word] or paths for word, paths in splits.items()}


def _split_folders(folder: Path) -> dict[str, list[Path]]:
    """Return the subfolders that are named after a split, by their names."""
    folders = {path.name: [path] for path in folder.iterdir() if path.name.lower() in SPLIT_WORDS and path.is_dir()}
    others = [path for path in folder.iterdir() if path.is_dir() and is_visible(path.name) and path.name not in folders]
    if others and len(folders) == 1:
        inside = (path.name for path in (folder / next(iter(folders))).iterdir())
        if all(name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES) for name in filter(is_visible, inside)):
            return {}  # beside bus/ and car/, train/ is a class
    return folders


def _is_saved(folder: Path) -> bool:
    """Return whether `Dataset.save_to_disk` wrote this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _open_saved(folder: Path, split: str | None) -> Source:
    """Open a Dataset or a DatasetDict that `save_to_disk` wrote."""
    import datasets

    try:
        dataset = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot load {folder}, which save_to_disk wrote: {first_line(error)}") from error
    name, chosen = str(folder), None
    if isinstance(dataset, datasets.DatasetDict):
        chosen = choose_split(split, list(dataset), name)
        name, dataset = f"{folder} ({chosen})", dataset[chosen]
    return dataset_source(dataset, name, "save_to_disk", folder.absolute(), chosen)

"""Reads YOLO folders: a .txt for each image, with a class number and a box on each line, and perhaps a data.yaml."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from vlm_finetune.data.column_names import ALL_CLASSES, OBJECTS
from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import SPLIT_WORDS, Source
from vlm_finetune.data.sources.image_folder import list_files
from vlm_finetune.data.sources.labelled_images import labelled_source, or_problem, pairing_key, splits_by_folder
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn_once

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
_LINE = re.compile(r"\s*\d+(\.0*)?(\s+-?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?){4,}\s*", re.IGNORECASE)
_PROBED_FILES = 200


def open_yaml(path: Path, split: str | None) -> Source:
    """Open the YOLO dataset that a data.yaml describes."""
    config = _read_yaml(path)
    folder = _located(path.parent, str(config.get("path") or ".")) or path.parent
    if source := open_yolo(folder, list_files(folder), split, path):
        return source
    raise UserError(f"{path} is taken for YOLO's data.yaml, and {folder} has no .txt of boxes for its images.")


def open_yolo(folder: Path, files: Sequence[str], split: str | None, config_file: Path | None = None) -> Source | None:
    """Open a YOLO folder with these files, or return None if the folder is something else."""
    images = [name for name in files if name.lower().endswith(IMAGE_SUFFIXES)]
    texts = {pairing_key(name): name for name in files if name.lower().endswith(".txt")}
    labels = {name: texts[pairing_key(name)] for name in images if pairing_key(name) in texts}
    # Beside its image a .txt may be a caption, and captions can be rows of numbers too.
    first_lines = list(filter(None, (_first_line(folder / name) for name in islice(labels.values(), _PROBED_FILES))))
    boxes = [line for line in first_lines if _LINE.fullmatch(line) and "." in line]
    if not (2 * len(boxes) > len(first_lines) or (labels and (config_file or "data.yaml" in files))):
        return None
    local_config = config_file or _config_in(folder)
    # The folder of a single split takes its class names from the folder above it.
    config_file = local_config or _config_in(folder.absolute().parent)
    config = _read_yaml(config_file) if config_file else {}
    name_file = next((folder / name for name in files if name.endswith(_NAME_FILES)), None)
    names = _names(config, name_file)
    if config_file and not names:
        warn_once(f"{config_file} lists no classes under `names`, so each is called by its number.")

    def fields(name: str) -> dict[str, Any]:
        """Return the record for an image. Raise BadRow for a label file that has no image."""
        if name in strays:
            raise BadRow("it has boxes, and there is no image of its name.")
        lines = enumerate(text.lines(folder / labels[name]), 1) if name in labels else ()
        objects = [_box(line, number, names, "kpt_shape" in config) for number, line in lines if line.strip()]
        # Among labelled images, a missing label file is YOLO's way to say that an image has no object.
        is_labelled = Path(name).parent in labelled_folders
        return {"image": name, OBJECTS: objects if is_labelled else None, ALL_CLASSES: list(names.values())}

    def read(name: str) -> tuple[str, dict[str, Any] | BadRow]:
        return labels.get(name, name), or_problem(lambda: fields(name))

    labelled_folders, paired = {Path(name).parent for name in labels}, set(labels.values())
    strays = {name for name in texts.values() if name not in paired and _LINE.fullmatch(_first_line(folder / name))}
    rows, unlabelled = sorted([*images, *strays]), {*images} - labels.keys()
    splits = (_declared(folder, config, rows) if local_config else {}) or splits_by_folder(rows, unlabelled) or rows
    label_files = [*(folder / name for name in labels.values()), *filter(None, [config_file, name_file])]
    return labelled_source(folder, "YOLO", splits, split, read, label_files)


def _first_line(path: Path) -> str:
    """Return a file's first line that is not blank, or an empty string if it has none or cannot be read."""
    with suppress(UserError):
        return next((line for line in text.lines(path) if line.strip()), "")
    return ""


def _config_in(folder: Path) -> Path | None:
    """Return a folder's data.yaml, or another YAML file that lists class names, or None."""
    for path in sorted(folder.glob("*.y*ml"), key=lambda path: (not path.stem.startswith("data"), path)):
        if path.stem in ("data", "dataset"):
            return path
        with suppress(UserError):
            if "names" in _read_yaml(path):
                return path
    return None


def _read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, with every value as text."""
    try:
        with text.open_text(path) as file:
            config = yaml.load(file, yaml.BaseLoader)  # otherwise a class called `no` would become False
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from error
    return config if isinstance(config, dict) else {}


def _names(config: dict[str, Any], name_file: Path | None) -> dict[str, str]:
    """Return the class names by class number, from data.yaml or else from a file with one name on each line."""
    names = config.get("names")
    if not isinstance(names, list | dict):
        names = [line.strip() for line in text.lines(name_file) if line.strip()] if name_file else []
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {str(number): name for number, name in pairs if isinstance(name, str)}


def _declared(folder: Path, config: dict[str, Any], rows: Sequence[str]) -> dict[str, list[str]]:
    """Return the rows of each split that data.yaml declares.

    A split is given as a folder, as a file that lists images, or as a list of those.
    """

    def inside(path: Path) -> str:
        return Path(os.path.relpath(path, folder)).as_posix()

    def members(entry: str) -> list[str]:
        """Return the rows that one folder or one list file stands for."""
        path = _located(folder, entry)
        if path is None:
            return []
        if path.is_file():
            lines = filter(None, map(str.strip, text.lines(path)))
            return [inside(_located(path.parent, line) or _located(folder, line) or folder / line) for line in lines]
        start = pairing_key(f"{inside(path)}/_".removeprefix("./"))[:-1]
        return [name for name in rows if pairing_key(name)[:-1][: len(start)] == start]

    splits = {}
    for word in SPLIT_WORDS:
        entries = config[word] if isinstance(config.get(word), list) else [config.get(word)]
        names = [name for entry in entries if entry for name in members(str(entry))]
        if names:
            splits[word] = names
    return splits


def _located(folder: Path, written: str) -> Path | None:
    """Return the existing file or folder that a path in a YOLO file means, or None.

    Such paths often start on another machine, or one folder too high. So the longest ending of the path that exists
    below `folder` is taken.
    """
    parts = [part for part in re.split(r"[\\/]", written) if part not in ("", ".", "..")]
    ends = [folder.joinpath(*parts[start:]) for start in range(max(len(parts), 1))]
    return next((path for path in [*ends, folder / written] if os.path.exists(path)), None)  # noqa: PTH110  It never raises.


def _box(line: str, number: int, names: dict[str, str], has_keypoints: bool) -> dict[str, Any]:
    """Return the label and the box on one line of a label file. A polygon gives the box around it."""
    words = line.split()
    if not _LINE.fullmatch(line) or not (len(words) % 2 or has_keypoints):
        raise BadRow(f"its line {number} is not a class's number, and then a box's centre and size or a polygon.")
    kind, numbers = words[0].partition(".")[0], list(map(float, words[1:]))
    if names and kind not in names:
        raise BadRow(f"its line {number} has the class {kind[:20]}, and only {len(names)} are named, from 0.")
    if len(numbers) > 4 and not has_keypoints:
        (left, *_, right), (top, *_, bottom) = sorted(numbers[::2]), sorted(numbers[1::2])
        numbers = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return {"label": names.get(kind, kind), "yolo": numbers[:4]}

"""Reads YOLO folders: a .txt for each image, with a class number and a box on each line, and perhaps a data.yaml."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ALL_CLASSES, OBJECTS
from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import SPLIT_WORDS, Source
from vlm_finetune.data.sources.folder_splits import listed_splits, splits_by_folder
from vlm_finetune.data.sources.image_folder import list_files
from vlm_finetune.data.sources.labelled_images import labelled_source, or_problem, pairing_key
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn_once

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
_MORE_NAME_FILES = (".names", ".labels", "labels.txt", "names.txt", "labelmap.txt")
_LINE = re.compile(r"\s*\d+(\.0*)?(\s+-?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?){4,}\s*", re.IGNORECASE)
_PROBED_FILES = 200


def open_yaml(path: Path, split: str | None, settings: DataSettings) -> Source:
    """Open the YOLO dataset that a data.yaml describes."""
    config = _read_yaml(path)
    folder = _located(path.parent, str(config.get("path") or ".")) or path.parent
    if source := open_yolo(folder, list_files(folder), split, settings, path):
        return source
    raise UserError(f"{path} is taken for YOLO's data.yaml, and {folder} has no .txt of boxes for its images.")


def open_yolo(
    folder: Path, files: Sequence[str], split: str | None, settings: DataSettings, config_file: Path | None = None
) -> Source | None:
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
    is_current = settings.reading_version > 1
    kinds = (_NAME_FILES, _MORE_NAME_FILES) if is_current else (_NAME_FILES,)
    name_file = next((folder / name for kind in kinds for name in files if name.endswith(kind)), None)
    if is_current and not {"kpt_shape", "task"} & config.keys() and boxes and all(map(_has_points_in_a_box, boxes)):
        raise UserError(
            f"The lines in {folder} could be polygons, or boxes with keypoints. For keypoints, add kpt_shape to "
            "a data.yaml. For polygons, add `task: segment` to it."
        )
    declared = _declared(folder, config) if local_config else {}
    outside = {
        inner
        for paths in declared.values()
        for path in paths
        if path.startswith("../")
        for inner in _label_and_image_files(folder, path)
    }
    images += sorted(name for name in outside if name.lower().endswith(IMAGE_SUFFIXES))
    texts |= {pairing_key(name): name for name in outside if name.lower().endswith(".txt")}
    labels = {name: texts[pairing_key(name)] for name in images if pairing_key(name) in texts}
    names = _names(config, name_file)
    if config_file and not names:
        warn_once(f"{config_file} lists no classes under `names`, so each is called by its number.")

    def fields(name: str) -> dict[str, Any]:
        """Return the record for an image. Raise BadRow for a label file that has no image."""
        if name in strays:
            raise BadRow("it has boxes, and there is no image of its name.")
        lines = enumerate(text.lines(folder / labels[name]), 1) if name in labels else ()
        objects = [_box(line, number, names, "kpt_shape" in config) for number, line in lines if line.strip()]
        if is_current:  # ultralytics drops repeated lines too
            objects = list({str(box): box for box in objects}.values())
        # Among labelled images, a missing label file is YOLO's way to say that an image has no object.
        is_labelled = Path(name).parent in labelled_folders
        return {"image": name, OBJECTS: objects if is_labelled else None, ALL_CLASSES: list(names.values())}

    def read(name: str) -> tuple[str, dict[str, Any] | BadRow]:
        return labels.get(name, name), or_problem(lambda: fields(name))

    labelled_folders, paired = {Path(name).parent for name in labels}, set(labels.values())
    strays = {name for name in texts.values() if name not in paired and _LINE.fullmatch(_first_line(folder / name))}
    rows, unlabelled = sorted([*images, *strays]), {*images} - labels.keys()
    may_have_lists = is_current and not splits_by_folder(rows[:1])
    lists = [name for name in files if may_have_lists and name not in paired and name not in strays]
    splits = (
        {word: found for word, paths in declared.items() if (found := _members(folder, paths, rows))}
        or listed_splits(folder, lists, lambda name, line: _listed_image(folder, folder / name, line))
        or splits_by_folder(rows, unlabelled, is_current)
        or rows
    )
    empty = [name for name in unlabelled if Path(name).parent in labelled_folders]
    if empty:
        warn_once(
            f"{len(empty):,} images in {folder} have no .txt, such as {min(empty)}, and count as showing no object."
        )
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


def _declared(folder: Path, config: dict[str, Any]) -> dict[str, list[str]]:
    """Return the folders and list files of each split that data.yaml declares, as paths from `folder`."""
    splits = {}
    for word in SPLIT_WORDS:
        entries = config[word] if isinstance(config.get(word), list) else [config.get(word)]
        paths = [_located(folder, str(entry)) for entry in entries if entry]
        if any(paths) and not all(paths):
            raise UserError(
                f"Not all of the {word} folders in {folder}'s data.yaml exist: {', '.join(map(str, entries))}."
            )
        splits[word] = [_from(folder, path) for path in paths if path]
    return splits


def _members(folder: Path, paths: Sequence[str], rows: Sequence[str]) -> list[str]:
    """Return the rows that these folders and list files stand for."""
    found = []
    for path in paths:
        if (folder / path).is_file():
            lines = filter(None, map(str.strip, text.lines(folder / path)))
            found += [_listed_image(folder, folder / path, line) for line in lines]
        else:
            start = pairing_key(f"{path}/_".removeprefix("./"))[:-1]
            is_outside = path.startswith("../")
            found += [
                n for n in rows if pairing_key(n)[:-1][: len(start)] == start and n.startswith("../") == is_outside
            ]
    return found


def _label_and_image_files(folder: Path, path: str) -> list[str]:
    """Return the files in a folder of images, and in the `labels` folder that belongs to it."""
    places = {path, "/labels/".join(f"{path}/".rsplit("/images/", 1)).rstrip("/")}
    return [f"{place}/{name}" for place in places for name in list_files(folder / place)]


def _listed_image(folder: Path, list_file: Path, line: str) -> str:
    return _from(folder, _located(list_file.parent, line) or _located(folder, line) or folder / line)


def _from(folder: Path, path: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def _located(folder: Path, written: str) -> Path | None:
    """Return the existing file or folder that a path in a YOLO file means, or None.

    A path that exists as written wins. Others often start on another machine, or one folder too high. So the longest
    ending that exists below `folder` is taken, but never a bare `images`, which would be another split's too.
    """
    parts = [part for part in re.split(r"[\\/]", written) if part not in ("", ".", "..")]
    starts = [start for start in range(len(parts)) if not start or parts[start:] != ["images"]]
    ends = [folder.joinpath(*parts[start:]) for start in starts]
    return next((path for path in [folder / written, *ends] if os.path.exists(path)), None)  # noqa: PTH110  It never raises.


def _has_points_in_a_box(line: str) -> bool:
    """Return whether a line reads as a box and then as points that are all inside it, which a polygon rarely does."""
    x, y, width, height, *rest = map(float, line.split()[1:])
    steps = [step for step in (2, 3) if rest and len(rest) % step == 0]
    points = (zip(rest[::step], rest[1::step], strict=True) for step in steps)
    return any(
        all(abs(a - x) <= width / 2 + 0.001 and abs(b - y) <= height / 2 + 0.001 for a, b in each) for each in points
    )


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

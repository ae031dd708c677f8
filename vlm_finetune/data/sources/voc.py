"""Reads Pascal VOC folders, which have an XML file for each image, beside it or in another folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ALL_CLASSES, OBJECTS
from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import Source
from vlm_finetune.data.sources.folder_splits import listed_splits, splits_by_folder
from vlm_finetune.data.sources.labelled_images import labelled_source, or_problem, pairing_key

MAX_FILE_BYTES = 20_000_000
_PROBED_FILES = 20


def open_voc(folder: Path, files: Sequence[str], split: str | None, settings: DataSettings) -> Source | None:
    """Open a Pascal VOC folder with these files, or return None if the folder is something else."""
    labels = [name for name in files if name.lower().endswith(".xml")]
    if not list(_annotations(folder, labels[:_PROBED_FILES])):
        return None
    images = [name for name in files if name.lower().endswith(IMAGE_SUFFIXES)]
    images = [name for name in images if "JPEGImages/" in name] or images  # leaves out segmentation masks
    by_key, by_name = {pairing_key(name): name for name in images}, {Path(name).name: name for name in images}
    labelled = set(map(pairing_key, labels))

    @cache
    def classes() -> list[str]:
        """Return the class names of all splits together, so that every split gets the same prompt."""
        names = (name.text for root in _annotations(folder, labels) for name in root.findall("object/name"))
        return sorted({name.strip() for name in names if name} - {""})

    def fields(name: str) -> dict[str, Any]:
        """Return the record for a label file, or for an image that has no label file."""
        if name.lower().endswith(IMAGE_SUFFIXES):
            return {"image": name, OBJECTS: None, ALL_CLASSES: classes()}
        root = _parse(folder / name)
        written = PureWindowsPath(root.findtext("filename", "").strip()).name
        image = by_key.get(pairing_key(name)) or by_name.get(written) or written or Path(name).stem
        size = {side: root.findtext(f"size/{side}") for side in ("width", "height")}
        return {"image": image, **size, OBJECTS: list(map(_box, root.findall("object"))), ALL_CLASSES: classes()}

    # An image with no label file has not been labelled, which is not the same as having no object.
    unpaired = [name for name in labels if pairing_key(name) not in by_key]
    named = {PureWindowsPath(root.findtext("filename", "").strip()).name for root in _annotations(folder, unpaired)}
    unlabelled = [name for name in images if pairing_key(name) not in labelled and Path(name).name not in named]
    rows = sorted([*labels, *unlabelled], key=pairing_key)
    by_id = {"/".join(pairing_key(name)): name for name in rows}
    by_stem = {pairing_key(name)[-1]: name for name in rows}

    def listed_row(list_name: str, line: str) -> str:
        """Return the row that a line of a list names. An id starts from the folder that has `ImageSets`."""
        root = list_name.rpartition("ImageSets/")[0]
        found = by_id.get(root + line) or by_id.get(root + line.rpartition(".")[0])
        return found or (None if root else by_stem.get(Path(line.split()[0]).stem)) or f"{root}Annotations/{line}.xml"

    is_current = settings.reading_version > 1
    lists = [name for name in files if is_current or re.fullmatch(r"(?i)imagesets/main/[a-z]+\.txt", name)]
    splits = listed_splits(folder, lists, listed_row) or splits_by_folder(rows, {*unlabelled}, is_current) or rows
    label_files = [folder / name for name in labels]
    return labelled_source(
        folder, "Pascal VOC", splits, split, lambda name: (name, or_problem(lambda: fields(name))), label_files
    )


def _parse(path: Path) -> ElementTree.Element:
    """Return the `<annotation>` element of a label file. Raise BadRow if the file is not a valid label file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadRow(f"it is over the limit of {MAX_FILE_BYTES // 10**6} MB for one image's labels.")
        root = ElementTree.parse(path).getroot()
    except OSError as error:
        raise BadRow(f"it cannot be read: {error.strerror}.") from error
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadRow(f"it is not valid XML: {error}. Fix it, and save it as UTF-8.") from error
    if root.tag != "annotation":
        raise BadRow(f"it contains <{root.tag[:80]}>, and not Pascal VOC's <annotation>.")
    return root


def _annotations(folder: Path, names: Sequence[str]) -> Iterator[ElementTree.Element]:
    """Yield the `<annotation>` element of each file that can be parsed."""
    for name in names:
        with suppress(BadRow):
            yield _parse(folder / name)


def _box(element: ElementTree.Element) -> dict[str, Any]:
    """Return the label and the corners of one `<object>` element."""
    try:
        left, top, right, bottom = (
            float(element.findtext(f"bndbox/{k}", "")) for k in ("xmin", "ymin", "xmax", "ymax")
        )
    except ValueError as error:
        raise BadRow("each object needs a bndbox with the numbers xmin, ymin, xmax and ymax.") from error
    # VOC names the first and the last pixel, from 1. A tool that counts from 0 is one pixel off.
    corners = [max(left - 1, min(left, 0)), max(top - 1, min(top, 0)), right, bottom]
    return {"label": element.findtext("name"), "xyxy": corners, "difficult": element.findtext("difficult", "0").strip()}

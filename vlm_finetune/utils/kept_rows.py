"""Keeps rows that were given in Python in the run folder, so that a run outlives its cache and can be moved.

The cache and a run folder have the same layout for them:

    rows/DIGEST/rows.json     The rows, or one file for each split. DIGEST follows from their content.
    rows/images/NAME          Their images. A row names one as `IMAGE_PREFIX` + NAME, wherever the folder lies.
"""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlm_finetune.utils.files import write_atomically

ROWS, IMAGES = "rows", "images"
IMAGE_PREFIX = "vlm-finetune-image:"
_KEPT_NAME = re.compile(rf"(?:^|/)({ROWS}/[0-9a-f]{{16}}(?:/rows\.json)?)$")
_IMAGE_NAME = re.compile(re.escape(IMAGE_PREFIX) + r"([0-9a-f]+\.\w+)")


def kept_name(dataset: str) -> str | None:
    """Return the path of a dataset of Python rows below its cache or run folder. Return None for any other dataset."""
    match = _KEPT_NAME.search(Path(dataset).as_posix())
    return match[1] if match else None


def images_folder(dataset: str) -> Path:
    """Return the folder with the images of a dataset of Python rows."""
    return _rows_folder(dataset).parent / IMAGES


def with_image_paths(value: Any, images: Path) -> Any:
    """Return a record, or a part of one, with the full path in place of each name of an image in `images`."""
    if isinstance(value, dict):
        return {key: with_image_paths(item, images) for key, item in value.items()}
    if isinstance(value, list):
        return [with_image_paths(item, images) for item in value]
    match = _IMAGE_NAME.fullmatch(value) if isinstance(value, str) else None
    return str(images / match[1]) if match else value


def keep_rows(recipe: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """Copy a recipe's Python rows and their images into the run folder. Return the recipe that names the copies."""

    def copy_into_run(dataset: str, name: str) -> str:
        target = str(run_folder / name)
        for file in _rows_folder(dataset).glob("*.json"):
            with file.open(encoding="utf-8") as lines:
                images = {image for line in lines for image in _IMAGE_NAME.findall(line)}
            for image in images:
                _copy_once(images_folder(dataset) / image, images_folder(target) / image)
            _copy_once(file, _rows_folder(target) / file.name)
        return name

    return _with_renamed_rows(recipe, copy_into_run)


def with_kept_rows(recipe: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """Return a saved recipe with the full paths of the Python rows that its run folder keeps."""

    def find_in_run(dataset: str, name: str) -> str:
        return str(run_folder / name) if (run_folder / name).exists() else dataset

    return _with_renamed_rows(recipe, find_in_run)


def _with_renamed_rows(recipe: dict[str, Any], rename: Callable[[str, str], str]) -> dict[str, Any]:
    """Copy a recipe, with `rename(dataset, kept_name(dataset))` in place of each dataset of Python rows."""
    recipe = copy.deepcopy(recipe)
    data: Any = recipe.get("data")
    mix = data.get("mix") if isinstance(data, dict) else None
    for entry in [data, *(mix if isinstance(mix, list) else [])]:
        for key in ("dataset", "eval_dataset"):
            dataset = entry.get(key) if isinstance(entry, dict) else None
            name = kept_name(dataset) if isinstance(dataset, str) else None
            if name:
                entry[key] = rename(entry[key], name)
    return recipe


def _rows_folder(dataset: str) -> Path:
    path = Path(dataset).expanduser().absolute()
    return path.parent if path.suffix == ".json" else path


def _copy_once(source: Path, target: Path) -> None:
    """Copy a file unless the target exists. Its name follows from its content, so it is then the same file."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, source.read_bytes())

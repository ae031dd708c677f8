"""Reads COCO files, which have a table of images and a table of annotations."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import ALL_CLASSES, OBJECTS
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import Record
from vlm_finetune.utils.errors import UserError

_READ_IN_ANNOTATIONS = ("id", "image_id", "category_id", "bbox", "area", "iscrowd", "ignore")


def coco_records(path: Path, tables: dict[str, Any], settings: DataSettings) -> Iterator[Record]:
    """Yield a record for each caption or, in a detection file, a record for each image with its boxes."""
    images, annotations = tables["images"], tables["annotations"]
    if not all(isinstance(entry, dict) for entry in (*images, *annotations)):
        raise UserError(f"{path}: in a COCO file, each of the images and annotations is a JSON object.")
    files = {str(image.get("id")): image.get("file_name") or image.get("coco_url") for image in images}
    has_captions = any("caption" in annotation for annotation in annotations)
    if annotations and not has_captions and not any("bbox" in annotation for annotation in annotations):
        raise UserError(f"{path} has COCO annotations with neither captions nor boxes. Pass a file that has some.")
    by_image: dict[str, list[dict[str, Any]]] = {}
    for number, annotation in enumerate(annotations, 1):
        location, image_id = f"{path} annotation {number}", str(annotation.get("image_id"))
        file = files.get(image_id)
        if not file:
            yield Record(location, BadRow(f"no entry of images has the id {image_id} and a file_name."))
        elif has_captions:
            yield Record(location, {"image": file, **annotation})
        else:
            by_image.setdefault(image_id, []).append(annotation)
    if not has_captions and (annotations or tables.get("categories")):
        yield from _with_objects(path, tables, files, by_image, settings.reading_version < 2)


def _with_objects(
    path: Path,
    tables: dict[str, Any],
    files: dict[str, Any],
    by_image: dict[str, list[dict[str, Any]]],
    as_first_release: bool,
) -> Iterator[Record]:
    """Yield a record for each image, with the label and the box of each of its annotations."""
    categories = tables.get("categories") or []
    if not isinstance(categories, list) or not all(
        isinstance(category, dict) and "name" in category for category in categories
    ):
        raise UserError(f"{path}: in a COCO file, each of the categories is a JSON object with an id and a name.")
    names = {str(category.get("id")): category["name"] for category in categories}
    counts = Counter(str(image.get("id")) for image in tables["images"])
    used = {str(annotation.get("category_id")) for annotation in tables["annotations"]}
    # Roboflow lists its project as a category without boxes, which is the parent of all others.
    parents = [entry.get("supercategory") for entry in categories if entry.get("supercategory") != entry["name"]]
    classes = [name for key, name in names.items() if key in used or name not in parents or as_first_release]

    def others(entry: dict[str, Any], prefix: str, *read: str) -> dict[str, Any]:
        """Return an entry's other keys, so that they are reported. The prefix keeps a layout from reading them."""
        flat = {key: value for key, value in entry.items() if key not in read}
        if isinstance(flat.get("attributes"), dict):  # CVAT's
            flat |= {f"attributes.{key}": value for key, value in flat.pop("attributes").items()}
        return {} if as_first_release else {prefix + key: value for key, value in flat.items()}

    def fields(image: dict[str, Any], image_id: str) -> dict[str, Any] | BadRow:
        """Return one image's record, or a BadRow if its id or a box's category is unclear."""
        if counts[image_id] > 1:
            return BadRow("several images have this id, so it is not known which one a box is on. Number them apart.")
        objects = []
        for annotation in by_image.get(image_id, ()):
            category = str(annotation.get("category_id", "object"))
            if names and category not in names:
                return BadRow(f"no entry of categories has the id {category}.")
            box = {"label": names.get(category, category), "xywh": annotation.get("bbox")}
            box |= {"iscrowd": annotation["iscrowd"]} if "iscrowd" in annotation else {}
            box |= {"difficult": annotation["ignore"]} if "ignore" in annotation and not as_first_release else {}
            objects.append(box | others(annotation, "annotation.", *_READ_IN_ANNOTATIONS))
        row = {"image": files[image_id], "image_id": image.get("id")}
        row |= {key: image[key] for key in ("width", "height") if key in image}
        row |= others(image, "image.", "id", "file_name", "width", "height")
        return row | {OBJECTS: objects if used or as_first_release else None, ALL_CLASSES: classes}

    for image in tables["images"]:
        yield Record(f"{path} image {image.get('id')}", fields(image, str(image.get("id"))))

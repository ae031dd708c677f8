"""COCO captions: a table of images and a table of annotations, joined into a row a caption."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import Record
from vlm_finetune.errors import UserError


def coco_records(path: Path, tables: dict[str, Any]) -> Iterator[Record]:
    images, annotations = tables["images"], tables["annotations"]
    if not all(isinstance(entry, dict) for entry in (*images, *annotations)):
        raise UserError(f"{path}: in a COCO file, each of the images and annotations is a JSON object.")
    if annotations and not any("caption" in annotation for annotation in annotations):
        raise UserError(f"{path} has COCO annotations without captions. Pass the captions file, or write rows of text.")
    files = {str(image.get("id")): image.get("file_name") or image.get("coco_url") for image in images}
    for number, annotation in enumerate(annotations, 1):
        image_id = annotation.get("image_id")
        file = files.get(str(image_id))
        missing = BadRow(f"no entry of images has the id {image_id} and a file_name.")
        yield Record(f"{path} annotation {number}", {"image": file, **annotation} if file else missing)

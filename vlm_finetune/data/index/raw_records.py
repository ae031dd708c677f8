"""Keeps a dataset's records as they are, for a user's `data.collate_fn`.

The scan calls `read_raw_record`, which finds the images in a record with any columns. The row that it returns is
indexed, split and sampled like any other. In a step, `raw_example` turns the row back into the record, with PIL images.
"""

import base64
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data import column_names
from vlm_finetune.data.column_names import chosen_names, plain_name
from vlm_finetune.data.index.image_finder import locate
from vlm_finetune.data.layouts import Reading, read_example
from vlm_finetune.data.media.images import is_image_name, suffix_of
from vlm_finetune.data.media.videos import is_video_name, video_suffix_of
from vlm_finetune.data.row import (
    MEDIA_KEY,
    BadRow,
    ImageReference,
    MediaFile,
    MediaReference,
    Row,
    Text,
    Turn,
    VideoReference,
    map_leaves,
)
from vlm_finetune.data.sources import exact_json
from vlm_finetune.utils.files import fingerprint

_BYTES_KEY = "$bytes"
_TEXT_KEYS = {*column_names.QUESTIONS, *column_names.ANSWERS, *column_names.CAPTIONS, "content", "value"}
_MEDIA_KEYS = {*column_names.IMAGES, *column_names.VIDEOS, *column_names.DOCUMENTS, "url"}
_ALWAYS_MEDIA_KEYS = {"image", "images", "video", "videos"}


def read_raw_record(fields: dict[str, Any], settings: DataSettings, image_roots: Sequence[Path]) -> Reading:
    """Return a row that carries the whole record, whether a layout can read the record's columns or not.

    If a layout can, the row has its usual turns, so that `evaluate` later recognises the rows that were held out.
    Otherwise the turns only list the images. Training never renders them in either case.
    """
    row = _row_by_layout(fields, settings)
    known = row.references if row else []
    own_root = fields.get(column_names.IMAGE_ROOT)
    if isinstance(own_root, str):
        image_roots = [*image_roots, *(root / own_root for root in image_roots)]
    finder = _MediaCells(settings, image_roots, {reference.source: reference for reference in known})
    record = {name: finder.marked(value, [plain_name(name)]) for name, value in fields.items()}
    if row is None or not set(finder.found) <= set(known):
        without_media = map_leaves(record, lambda value: None if isinstance(value, MediaReference) else value)
        turns = Turn.of("user", *finder.found, fingerprint(without_media)), Turn.of("assistant", "(collate_fn)")
        row = Row("", turns)
    return Reading(replace(row, record=record), "collate_fn", tuple(fields), ())


def raw_example(row: Row, load: Callable[[MediaFile], Any]) -> dict[str, Any]:
    """Return a new copy of the row's record, with what `load` returns in place of each image or video.

    A document with several pages becomes a list.
    """
    files = {file.digest: file for file in row.images}

    def restore(value: dict[str, Any]) -> Any:
        if value.keys() == {MEDIA_KEY}:
            loaded = [load(files[digest]) for digest in value[MEDIA_KEY]]
            return loaded[0] if len(loaded) == 1 else loaded
        return base64.b64decode(value[_BYTES_KEY]) if value.keys() == {_BYTES_KEY} else value

    return dict(json.loads(json.dumps(row.record), object_hook=restore))


def _row_by_layout(fields: dict[str, Any], settings: DataSettings) -> Row | None:
    """Return the record as a layout reads it, if that gives a plain chat that the scan would have no objection to."""
    try:
        row = read_example(fields, settings).row
    except BadRow:
        return None
    answers = [turn for turn in row.turns if turn.role == "assistant"]
    has_answers = bool(answers) and all(turn.trained and turn.text.strip() for turn in answers)
    is_plain = all(isinstance(part, Text | MediaReference) for turn in row.turns for part in turn.parts)
    has_reasoning = any("think>" in turn.text for turn in answers)
    return row if has_answers and is_plain and not has_reasoning else None


@dataclass
class _MediaCells:
    """Finds the values of one record that are images or videos."""

    settings: DataSettings
    image_roots: Sequence[Path]
    known: dict[Any, MediaReference]
    """The images that a layout has found in the record, by their sources."""
    found: list[MediaReference] = field(default_factory=list)

    def marked(self, value: Any, keys: list[str]) -> Any:
        """Return `value` as JSON data, with a reference in place of each image. `keys` lead from the record to it."""
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # how the datasets library stores an image
            return self.marked(value["bytes"] or value["path"], [*keys, "image"])
        if isinstance(value, dict):
            return {name: self.marked(item, [*keys, plain_name(str(name))]) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(item, keys) for item in value]
        if isinstance(value, str | bytes) and self._is_media(value, keys):
            kind = VideoReference if _is_video(value) else ImageReference
            self.found.append(self.known.get(value) or kind(value))
            return self.found[-1]
        if isinstance(value, bytes):
            return {_BYTES_KEY: base64.b64encode(value).decode()}
        return json.loads(exact_json.dump(value))  # the sources keep a JSON number as text

    def _is_media(self, value: str | bytes, keys: list[str]) -> bool:
        if isinstance(value, bytes):
            return bool(suffix_of(value) or video_suffix_of(value))
        if value.startswith(("data:image/", "data:video/")):
            return True
        if self.settings.image_column is not None:
            return bool(value.strip()) and ".".join(keys) in chosen_names(self.settings.image_column)
        if value in self.known and keys[-1] in _MEDIA_KEYS:
            return True
        if not (is_image_name(value) or is_video_name(value)):
            return False
        if keys[-1] in _ALWAYS_MEDIA_KEYS:
            return True  # if the file is missing, the scan reports a bad row
        if keys[-1] in _TEXT_KEYS and not Path(value).is_absolute():
            return False  # an answer may be the name of a file
        return any(os.path.isfile(locate(value, root)) for root in self.image_roots)  # noqa: PTH113  Path's can raise.


def _is_video(source: str | bytes) -> bool:
    if isinstance(source, bytes):
        return suffix_of(source) is None
    return source.startswith("data:video/") or is_video_name(source)

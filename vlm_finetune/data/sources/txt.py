"""Reads a .txt file: one document on each line, or images with their text, as PaddleOCR and Flickr list them."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import known_names, plain_name
from vlm_finetune.data.media.images import IMAGE_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import text
from vlm_finetune.data.sources.base import Record
from vlm_finetune.data.sources.delimited import HEADER_LINES, read_delimited
from vlm_finetune.data.sources.json_files import read_json
from vlm_finetune.utils.errors import UserError

_SUFFIX = rf"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
# Flickr numbers an image's captions: 1.jpg#0. A name with spaces in it needs a separator that is no space.
_LABELLED = re.compile(
    rf"\s*(?P<image>[^\s,;|\"]{{1,1000}}?{_SUFFIX}|[^\t,;|\"]{{1,1000}}?{_SUFFIX}(?=[\t,;|#]))(#\d+)?"
    r"((?P<separator> *[\t,;|]| +)(?P<text>.*))?"
)
_IMAGE_CELL = re.compile(rf'(^|[\t,;|])"?[^\s,;|"]+{_SUFFIX}"?([\t,;|]|$)')


def read_txt(path: Path, settings: DataSettings) -> Iterator[Record]:
    """Yield the records of a .txt file. Its first lines show whether it is JSON, a table, labels or plain text."""
    head = _head(path)
    if settings.layout == "text" or not head:
        return _documents(path)
    if _is_json(head):
        return read_json(path, settings)
    if _has_header(head, settings):
        return read_delimited(path, settings)
    labels = _labels(head)
    if not labels:
        if _has_image_cells(head) or ("\t" in head[0] and len(head[0]) < 200 and " " not in head[0].strip()):
            return read_delimited(path, settings)
        return _documents(path)
    separators = [(label["separator"] or " ")[-1] for label in labels]
    texts = [label["text"] or "" for label in labels]
    is_quoted = all(label_text.lstrip().startswith('"') for label_text in texts) and separators[0] not in "\t "
    has_more_columns = separators[0] in "\t|" and all(separators[0] in label_text for label_text in texts)
    return read_delimited(path, settings) if is_quoted or has_more_columns else _labelled(path)


def is_table(path: Path, settings: DataSettings) -> bool:
    """Return whether a .txt file contains rows of data, and not only prose or a list of file names."""
    try:
        head = _head(path)
    except UserError:
        return False
    if labels := _labels(head):
        return any(label["text"] for label in labels)
    return bool(head) and (_is_json(head) or _has_header(head, settings) or _has_image_cells(head))


def _head(path: Path) -> list[str]:
    """Return the first lines of a file that are not blank."""
    return [line.rstrip("\n") for line in islice(filter(str.strip, text.lines(path)), HEADER_LINES)]


def _is_json(head: list[str]) -> bool:
    return all(line.lstrip().startswith('{"') and line.rstrip().endswith("}") for line in head)


def _has_header(head: list[str], settings: DataSettings) -> bool:
    """Return whether the first line names at least two known columns."""
    names = {plain_name(name.strip(' "')) for name in re.split("[\t,;|]", head[0][:1000])}
    return len(names & known_names(settings)) > 1 and not _LABELLED.match(head[0])


def _has_image_cells(head: list[str]) -> bool:
    """Return whether most lines have a cell that is an image's name."""
    return 2 * sum(bool(_IMAGE_CELL.search(line[:10_000])) for line in head) > len(head)


def _labels(head: list[str]) -> list[re.Match[str]]:
    """Return a match for each line that starts with an image's path, or an empty list unless most lines do."""
    labels = list(filter(None, map(_LABELLED.fullmatch, head)))
    return labels if 2 * len(labels) > len(head) else []


def _labelled(path: Path) -> Iterator[Record]:
    """Yield a record for each line of the form `IMAGE TEXT`."""
    for number, line in enumerate(text.lines(path), 1):
        if label := _LABELLED.fullmatch(line.rstrip("\n")):
            words = (label["text"] or "").removeprefix("" if label["separator"] == "\t" else " ")
            if label["separator"] == "," and re.fullmatch(r'"([^"]|"")*"', words):
                words = words[1:-1].replace('""', '"')
            yield Record(f"{path}:{number}", {"image": label["image"], "text": words})
        elif line.strip():
            yield Record(f"{path}:{number}", BadRow("it does not start with an image's path, as the other lines do."))


def _documents(path: Path) -> Iterator[Record]:
    """Yield each line as a record of plain text."""
    return (Record(f"{path}:{number}", {"text": line.rstrip("\n")}) for number, line in enumerate(text.lines(path), 1))

"""WebDataset: tar shards, in which the files that share a name up to its first dot are one row."""

import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import CAPTIONS, chosen_columns, plain_name
from vlm_finetune.data.media.images import IMAGE_SUFFIXES, MAX_FILE_BYTES
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.base import Record, Source, file_stamp
from vlm_finetune.data.sources.image_folder import is_visible
from vlm_finetune.utils.errors import first_line

_TEXT_COLUMNS = {"txt": "text", "text": "text", "caption": "text", "cls": "label"}
Sample = dict[str, tarfile.TarInfo]
"""By all that follows the first dot of each file's name."""


def open_shards(paths: Sequence[Path], settings: DataSettings) -> Source:
    def records() -> Iterator[Record]:
        return (record for path in paths for record in _records(path, settings))

    name = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    identity = [[str(path), str(path.resolve()), file_stamp(path)] for path in paths]
    roots = (paths[0].absolute().parent,)
    return Source(name, "WebDataset", records, roots, identity, counter=lambda: sum(map(_count, paths)))


def _records(path: Path, settings: DataSettings) -> Iterator[Record]:
    try:
        with _opened(path) as tar:
            for key, sample in _samples(tar).items():
                try:
                    fields: dict[str, Any] | BadRow = _fields(tar, sample, settings) | {"__key__": key}
                except BadRow as problem:
                    fields = problem
                yield Record(f"{path} sample {key}", fields)
    except BadRow as problem:
        yield Record(str(path), problem)


def _count(path: Path) -> int:
    try:
        with _opened(path) as tar:
            return len(_samples(tar))
    except BadRow:
        return 1


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, encoding="utf-8", errors="backslashreplace") as tar:
            yield tar
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        cause = first_line(error).removesuffix(":")
        raise BadRow(f"the shard is damaged ({cause}), so none of its samples is read. Copy it again.") from error


def _samples(tar: tarfile.TarFile) -> dict[str, Sample]:
    """A sample's files need not be neighbours: `tar` takes a folder in any order."""
    samples: dict[str, Sample] = {}
    for member in tar.getmembers():
        path = PurePosixPath(member.name)
        stem, _, suffix = path.name.partition(".")
        if suffix and not member.isdir() and all(map(is_visible, path.parts)) and not stem.startswith("__"):
            sample = samples.setdefault(str(path.parent / stem), {})
            if sample.setdefault(suffix.lower(), member) is not member:
                raise tarfile.ReadError(f"it has {member.name} twice")
    _require_end(tar)
    return samples


def _require_end(tar: Any) -> None:
    """tarfile takes a missing or a damaged header for the archive's end, and says nothing."""
    tar.fileobj.seek(tar.offset)
    if len(rest := tar.fileobj.read(2**20)) < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")
    while rest:
        if rest.strip(b"\0"):
            raise tarfile.ReadError("a header is broken, or several archives are joined")
        rest = tar.fileobj.read(2**20)


def _fields(tar: tarfile.TarFile, sample: Sample, settings: DataSettings) -> dict[str, Any]:
    images = {name: _content(tar, member) for name, member in sample.items() if f".{name}".endswith(IMAGE_SUFFIXES)}
    unnamed = {"", *(name.rpartition(".")[0] for name in images if len(images) == 1)}  # as in photo.v2.jpg
    inner: dict[str, Any] = {}
    files = _image_columns(images)
    for name, member in sample.items():
        stem, _, kind = name.rpartition(".")
        column = "" if stem in unnamed else stem.replace(".", "_")
        if kind == "json":
            value = exact_json.parse(_text(tar, member))
            if isinstance(value, dict) and not column and "json" not in chosen_columns(settings):
                inner = value
            else:
                files[column or "json"] = value
        elif kind in _TEXT_COLUMNS:
            files[column or _TEXT_COLUMNS[kind]] = _text(tar, member).strip()
        elif f".{kind}" in VIDEO_SUFFIXES:
            files[column or "video"] = _content(tar, member)
        elif name not in images:
            files[name.replace(".", "_")] = member.name  # so that it is listed as not read
    # A file counts for more than what the JSON says of it.
    replaced = {*files, *(("image", "images") if images else ()), *(CAPTIONS if "text" in files else ())}
    return files | {f"json_{key}" if plain_name(key) in replaced else key: value for key, value in inner.items()}


def _image_columns(images: dict[str, bytes]) -> dict[str, Any]:
    stems = {name: name.rpartition(".")[0] for name in images}
    if len(images) == 1:
        return {"image": next(iter(images.values()))}
    if images and all(stem.isdecimal() for stem in stems.values()):
        return {"images": [images[name] for name in sorted(images, key=lambda name: int(stems[name]))]}
    return {name.replace(".", "_"): content for name, content in images.items()}


def _text(tar: tarfile.TarFile, member: tarfile.TarInfo) -> str:
    try:
        return _content(tar, member).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BadRow(f"its file {member.name} is not UTF-8 text.") from error


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    """Nothing is unpacked under its own name, and a link leads only to another file of the shard."""
    try:
        file = tar.extractfile(member) if member.size <= MAX_FILE_BYTES else None
    except (KeyError, RecursionError) as error:
        raise BadRow(f"its file {member.name} is a link out of the shard. Pack it with tar --dereference.") from error
    if file is None or len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise BadRow(f"its {member.name} is no plain file of up to {MAX_FILE_BYTES // 10**6} MB, which is the limit.")
    return content

"""Finds and reads WebDataset tar shards, in which the files that share a name up to its first dot are one record."""

import errno
import glob
import io
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import CAPTIONS, chosen_columns, plain_name
from vlm_finetune.data.media.images import IMAGE_SUFFIXES, MAX_FILE_BYTES
from vlm_finetune.data.media.videos import VIDEO_SUFFIXES
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources import exact_json
from vlm_finetune.data.sources.base import Record, Source, file_stamp
from vlm_finetune.data.sources.image_folder import is_visible, list_files
from vlm_finetune.utils.errors import UserError, first_line

_TEXT_COLUMNS = {"txt": "text", "text": "text", "caption": "text", "cls": "label"}
Sample = dict[str, tarfile.TarInfo]
"""The files of one record. Each key is the part of a file's name after its first dot."""
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_SHARDS = 100_000
_BRACES = re.compile(r"\{(?:(\d{1,12})\.\.(\d{1,12})|([^{}]*,[^{}]*))\}")
# These are the files that img2dataset, timm and wids write beside their shards.
_BOOKKEEPING = re.compile(r"\d+\.parquet|.*(stats|info|sizes|index)\.json")


def open_shards(paths: Sequence[Path], settings: DataSettings) -> Source:
    """Open these tar files as one source."""

    def records() -> Iterator[Record]:
        return (record for path in paths for record in _records(path, settings))

    name = str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    identity = [[str(path), str(path.resolve()), file_stamp(path)] for path in paths]
    roots = (paths[0].absolute().parent,)
    return Source(
        name,
        "WebDataset",
        records,
        roots,
        identity,
        counter=lambda: sum(map(_count, paths)),
        reads=("*.json", "*.parquet"),
    )


def _records(path: Path, settings: DataSettings) -> Iterator[Record]:
    """Yield a record for each sample of a shard. A damaged shard gives one bad record."""
    try:
        with _opened(path) as tar, TemporaryFile() as unpacked:
            samples = _samples(tar)
            stream: Any = tar.fileobj
            if not isinstance(stream, io.BufferedReader):  # each seek backwards would unpack it from the start
                stream.seek(0)
                shutil.copyfileobj(stream, unpacked)
                stream.close()
                tar.fileobj = unpacked
            for key, sample in samples.items():
                try:
                    fields: dict[str, Any] | BadRow = _fields(tar, sample, settings) | {"__key__": key}
                except BadRow as problem:
                    fields = problem
                yield Record(f"{path} sample {key}", fields)
    except BadRow as problem:
        yield Record(str(path), problem)


def _count(path: Path) -> int:
    """Return how many records `_records` yields for a shard."""
    try:
        with _opened(path) as tar:
            return len(_samples(tar))
    except BadRow:
        return 1


@contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    """Open a shard, and raise BadRow for any error in reading it."""
    try:
        with tarfile.open(path, encoding="utf-8", errors="backslashreplace") as tar:
            yield tar
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        cause = first_line(error).removesuffix(":")
        raise BadRow(f"the shard is damaged ({cause}), so none of its samples is read. Copy it again.") from error


def _samples(tar: tarfile.TarFile) -> dict[str, Sample]:
    """Group a shard's files by sample. They need not be adjacent, since `tar` packs a folder in any order."""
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
    """Raise ReadError unless the archive really ends where `tarfile` stopped reading.

    `tarfile` silently takes a missing or damaged header for the end of the archive.
    """
    tar.fileobj.seek(tar.offset)
    rest = tar.fileobj.read(2**20)
    if len(rest) < tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")
    while rest:
        if rest.strip(b"\0"):
            raise tarfile.ReadError("a header is broken, or several archives are joined")
        rest = tar.fileobj.read(2**20)


def _fields(tar: tarfile.TarFile, sample: Sample, settings: DataSettings) -> dict[str, Any]:
    """Return a sample's columns: its images, texts and videos, and the keys of its JSON file."""
    images = {name: _content(tar, member) for name, member in sample.items() if f".{name}".endswith(IMAGE_SUFFIXES)}
    unnamed = {"", *(name.rpartition(".")[0] for name in images if len(images) == 1)}  # as in photo.v2.jpg
    json_fields: dict[str, Any] = {}
    files = _image_columns(images)
    for name, member in sample.items():
        stem, _, kind = name.rpartition(".")
        column = "" if stem in unnamed else stem.replace(".", "_")
        if kind == "json":
            value = exact_json.parse(_text(tar, member))
            if isinstance(value, dict) and not column and "json" not in chosen_columns(settings):
                json_fields = value
            else:
                files[column or "json"] = value
        elif kind in _TEXT_COLUMNS:
            files[column or _TEXT_COLUMNS[kind]] = _text(tar, member).strip()
        elif f".{kind}" in VIDEO_SUFFIXES:
            files[column or "video"] = _content(tar, member)
        elif name not in images:
            files[name.replace(".", "_")] = member.name  # so that it is listed as not read
    # Where a file and a JSON key would give the same column, the file keeps the name.
    replaced = {*files, *(("image", "images") if images else ()), *(CAPTIONS if "text" in files else ())}
    return files | {f"json_{key}" if plain_name(key) in replaced else key: value for key, value in json_fields.items()}


def _image_columns(images: dict[str, bytes]) -> dict[str, Any]:
    """Return a sample's images as columns: `image` for one, `images` if they are numbered, or else one each."""
    stems = {name: name.rpartition(".")[0] for name in images}
    if len(images) == 1:
        return {"image": next(iter(images.values()))}
    if images and all(stem.isdecimal() for stem in stems.values()):
        return {"images": [images[name] for name in sorted(images, key=lambda name: int(stems[name]))]}
    return {name.replace(".", "_"): content for name, content in images.items()}


def _text(tar: tarfile.TarFile, member: tarfile.TarInfo) -> str:
    """Return a file of a shard as text. Raise BadRow if it is not UTF-8."""
    try:
        return _content(tar, member).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise BadRow(f"its file {member.name} is not UTF-8 text.") from error


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    """Return the bytes of a file in a shard. Raise BadRow if it is too large or not a plain file.

    No file gets its own name on disk, and a link may lead only to another file of the same shard.
    """
    try:
        file = tar.extractfile(member) if member.size <= MAX_FILE_BYTES else None
    except (KeyError, RecursionError) as error:
        raise BadRow(f"its file {member.name} is a link out of the shard. Pack it with tar --dereference.") from error
    content = None if file is None else file.read(MAX_FILE_BYTES + 1)
    if content is None or len(content) > MAX_FILE_BYTES:
        raise BadRow(f"its {member.name} is no plain file of up to {MAX_FILE_BYTES // 10**6} MB, which is the limit.")
    return content


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith(SHARD_SUFFIXES)


def shards_in(folder: Path, tables: list[Path]) -> list[Path]:
    """Return the shards in a folder, whose data files are `tables`.

    Return none if the folder also has a data file or an image. A tar file is then only the archive that they came from.
    """
    found = [path for subfolder in ("", "data") for path in (folder / subfolder).glob("*") if is_shard(path)]
    if not found or not all(_BOOKKEEPING.fullmatch(path.name) for path in tables):
        return []
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in list_files(folder)):
        return []
    return sorted(path for path in found if is_visible(path.name) and not path.is_dir())


def shards_matching(pattern: Path) -> list[Path]:
    """Return the existing shards that a glob or a brace pattern names."""
    return [path for name in _names(pattern) for path in _matches(name)] if is_shard(pattern) else []


def require_shards(pattern: Path) -> list[Path]:
    """Return the shards that a pattern names. Raise UserError if one is missing, as after a partial copy."""
    names = _names(pattern)
    if missing := [name for name in names if not _matches(name)]:
        more = f", nor do {len(missing) - 1:,} more of its {len(names):,} shards" if len(missing) > 1 else ""
        raise UserError(f"The dataset {pattern} cannot be read: {missing[0]} does not exist{more}.")
    return list(dict.fromkeys(shards_matching(pattern)))


def _matches(name: str) -> list[Path]:
    """Return the file with exactly this name, or else the files that match it as a glob."""
    return [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207


def _names(pattern: Path) -> list[str]:
    """Return the names that a brace pattern expands to. Raise UserError if there are too many."""
    names = list(islice(_expanded(str(pattern)), MAX_SHARDS + 1))
    if len(names) > MAX_SHARDS:
        raise UserError(f"The dataset {pattern} names over {MAX_SHARDS:,} shards, which is the limit.")
    return names


def _expanded(pattern: str) -> Iterator[str]:
    """Yield each name of a brace pattern, such as `shard-{000..009}.tar` or `{a,b}.tar`."""
    match = _BRACES.search(pattern)
    if not match:
        yield pattern
        return
    first, last, words = match.groups()
    low, high = sorted([first, last], key=int) if first else ("0", "0")
    for choice in words.split(",") if words else (str(n).zfill(len(low)) for n in range(int(low), int(high) + 1)):
        yield from _expanded(pattern[: match.start()] + choice + pattern[match.end() :])

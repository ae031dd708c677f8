"""Reads a source once into an index, and names its bad rows."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from vlm_finetune import __version__
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.conversation import BadRow, ImageFile, Row
from vlm_finetune.data.encoding import EncodedRow, RowEncoder
from vlm_finetune.data.images import content_digest, inspect_image
from vlm_finetune.data.index import INDEX_VERSION, RowIndex, write_index
from vlm_finetune.data.layouts import read_conversation
from vlm_finetune.data.sources import Record, Source
from vlm_finetune.data.sources.base import file_stamp
from vlm_finetune.errors import UserError
from vlm_finetune.files import fingerprint, staged_folder, write_atomically
from vlm_finetune.terminal import counted, track

SHOWN_PROBLEMS = 20


def scan(source: Source, encoder: RowEncoder, settings: DataSettings, cache: Path) -> RowIndex:
    """The source's index. Of several processes, one builds it and the others wait for it."""
    if source.count == 0:
        raise UserError(f"The dataset {source.name} has no rows. Check the file, and any slice in --split.")
    reading = [settings.prompt, settings.prompt_first, settings.train_on, _token_limit(encoder, settings)]
    key = fingerprint(INDEX_VERSION, __version__, source.identity, reading, encoder.spec.token_fingerprint())
    folder = cache / "index" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_current(folder):
            with staged_folder(folder) as staged, (staged / "stamps.jsonl").open("w") as stamps:
                write_index(staged, _good_rows(source, encoder, settings, _image_finder(source, cache, stamps)))
    return RowIndex(folder)


def _is_current(folder: Path) -> bool:
    try:
        with (folder / "stamps.jsonl").open() as stamps:
            return all(file_stamp(Path(path)) == stamp for path, stamp in map(json.loads, stamps))
    except OSError:
        return False


def _token_limit(encoder: RowEncoder, settings: DataSettings) -> int | None:
    return settings.max_length or encoder.spec.context_length


def _image_finder(source: Source, cache: Path, stamps: TextIO) -> Callable[[str | bytes], ImageFile]:
    @lru_cache(maxsize=4096)
    def inspect(path: Path) -> ImageFile:
        image = inspect_image(path)
        stamps.write(json.dumps([str(path), file_stamp(path)]) + "\n")
        return image

    def find(image: str | bytes) -> ImageFile:
        if isinstance(image, str):
            return inspect(source.image_root / image)
        path = cache / "images" / content_digest(image)  # an embedded image gets a file, so that rows stay small
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, image)
        return inspect(path)

    return find


def _good_rows(
    source: Source, encoder: RowEncoder, settings: DataSettings, find_image: Callable[[str | bytes], ImageFile]
) -> Iterator[tuple[Row, EncodedRow]]:
    shown, bad_rows = [], 0
    for record in track(source.records(), "Reading rows", source.count):
        try:
            yield _read(record, encoder, settings, find_image)
        except BadRow as problem:
            bad_rows += 1
            if bad_rows <= SHOWN_PROBLEMS:
                shown.append(f"  {record.location}: {problem}")
    if bad_rows:
        more = [f"  and {bad_rows - len(shown):,} more."] if bad_rows > len(shown) else []
        raise UserError("\n".join([f"{source.name} has {counted(bad_rows, 'bad row')}:", *shown, *more]))


def _read(
    record: Record, encoder: RowEncoder, settings: DataSettings, find_image: Callable[[str | bytes], ImageFile]
) -> tuple[Row, EncodedRow]:
    if isinstance(record.fields, BadRow):
        raise record.fields
    conversation = read_conversation(record.fields, settings)
    answers = [turn for turn in conversation.turns if turn.role in ("assistant", "document") and turn.trained]
    if not answers or not all(turn.text.strip() for turn in answers):
        raise BadRow("it has no answer to learn from.")
    row = Row(record.location, conversation.turns, tuple(map(find_image, conversation.images)))
    encoded, limit = encoder.encode(row), _token_limit(encoder, settings)
    if limit and len(encoded) > limit:
        raise BadRow(
            f"it has {len(encoded)} tokens, over the limit of {limit}. See --max-length and --max-image-tokens."
        )
    return row, encoded

"""A dataset's rows in order, without a model: the first half of the scan, and all that prediction needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.data.column_names import IMAGE_ROOT
from vlm_finetune.data.index.advice import first_row_advice, require_images
from vlm_finetune.data.index.bad_rows import Problem, listing
from vlm_finetune.data.index.image_finder import MediaFinder, save_embedded
from vlm_finetune.data.index.reader import Reader
from vlm_finetune.data.layouts import Reading
from vlm_finetune.data.layouts.requirements import RowRequirements
from vlm_finetune.data.media.box_images import with_placed_boxes
from vlm_finetune.data.row import BadRow, Row, VideoReference
from vlm_finetune.data.sources import Record, Source, exact_json, open_source
from vlm_finetune.utils.cache import copies_folder, trim
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import cache_root
from vlm_finetune.utils.terminal import warn


def open_reader(name: str, split: str | None, settings: Settings, image_root: str | None = None) -> Reader:
    """--image-root binds the dataset that it was given for. For another, it is one more place to look."""
    data = settings.data
    source = open_source(name, split, data, cache_root(settings.fast.cache_dir))
    image_root = image_root or (data.eval_image_root if name == data.eval_dataset else None)
    image_root = image_root or (data.image_root if name == data.dataset else None)
    given = Path(image_root).expanduser().absolute() if image_root else None
    if given and not given.is_dir():
        raise UserError(f"The image root {image_root} is not a folder. Mend --image-root.")
    others = [Path(root).expanduser().absolute() for root in (data.image_root, data.shared_image_root) if root]
    source = replace(source, image_roots=(*source.image_roots, *others, Path.cwd()))
    return Reader(source, data, given, purpose=RowRequirements.of(settings.objective))


@contextmanager
def open_finder(reader: Reader, cache: Path, decodes: bool) -> Iterator[MediaFinder]:
    with copies_folder(cache, (reader.source.whole or reader.source).name) as copies:
        yield MediaFinder(reader.settings, cache, decodes, copies)


def find_images(record: Record, reading: Reading | Row | BadRow, finder: MediaFinder) -> Row:
    if isinstance(reading, BadRow):
        raise reading
    row = replace(reading.row if isinstance(reading, Reading) else reading, location=record.location)
    root = record.image_root or Path.cwd()
    row = row.resolved(lambda each: finder.find_video(each, root) if isinstance(each, VideoReference) else each)
    return with_placed_boxes(row.resolved(lambda image: finder.find(image.source or "", root, image.page)))


def read_rows(
    name: str,
    split: str | None,
    settings: Settings,
    *,
    check: Callable[[Row], object] | None = None,
    decode: bool = False,
    image_root: str | None = None,
    expects_images: bool = False,
    on_row: Callable[[int], object] | None = None,
) -> Iterator[tuple[Record, Row]]:
    """The good rows, with or without answers. The bad ones, by `check` too, are raised together at the end.

    Before each row is yielded, `on_row` gets its position in the source. Bad and blank rows have positions too.
    """
    reader = replace(open_reader(name, split, settings, image_root), for_training=False)
    problems, count, has_images, cache = [], 0, False, cache_root(settings.fast.cache_dir)
    with open_finder(reader, cache, decode) as finder:
        records = _with_positions(reader.source)
        entries = ((position, *entry) for position, whole in records for entry in reader.entries(whole))
        for position, record, reading in entries:
            try:
                row = find_images(record, reading, finder)
                if check:
                    check(row)
            except BadRow as problem:
                problems.append(Problem(record.location, str(problem)))
            else:
                count, has_images = count + 1, has_images or bool(row.images)
                if on_row:
                    on_row(position)
                yield record, row
            finder.stamps.clear()
        if finder.copies.exists():
            trim(cache, settings.fast.cache_gb)
    if problems and not (count and settings.data.skip_bad_rows):
        advice = "" if count else f"\n{first_row_advice(reader)}".rstrip()
        raise UserError(listing(reader.source.name, problems, len(problems)) + advice)
    if problems:
        warn(listing(reader.source.name, problems, len(problems)) + "\nThey were skipped.")
    if not count:
        raise no_rows(reader.source)
    if expects_images and not has_images:
        require_images(reader, is_trained_on=False)


def _with_positions(source: Source) -> Iterator[tuple[int, Record]]:
    blank_rows = 0
    for number, record in enumerate(source.records()):
        blank_rows += record.blank_rows_before
        yield number + blank_rows, record


def no_rows(source: Source) -> UserError:
    return UserError(f"The dataset {source.name} has no rows. Check the file, and any slice in --split.")


def json_line(record: Record, output: Path, **added: Any) -> str:
    """The record's own columns and these, as a line of the file `output` that can be read back as a dataset."""
    assert isinstance(record.fields, dict), "a record that was read has fields"
    output = output.absolute()
    fields = _without_embedded(record.fields, output.with_name(f"{output.stem}_images"))
    if record.image_root and (IMAGE_ROOT in fields or record.image_root.resolve() != output.parent.resolve()):
        fields[IMAGE_ROOT] = str(record.image_root.resolve())
    # An unread column may hold half of a character, which only its JSON escape can carry.
    return exact_json.dump(fields | added).encode(errors="backslashreplace").decode() + "\n"


def _without_embedded(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"}:
            return _without_embedded(value["bytes"] or value["path"], folder)
        return {name: _without_embedded(item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_embedded(item, folder) for item in value]
    if isinstance(value, bytes) or (
        isinstance(value, str) and value.startswith(("data:image/", "data:video/", "data:application/pdf"))
    ):
        with suppress(BadRow):
            return str(save_embedded(value, folder))
    return value

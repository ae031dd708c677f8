"""Reads a dataset's rows in order, without a model. This is the first half of a scan, and all that prediction needs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import IMAGE_ROOT, plain_name
from vlm_finetune.data.index.advice import first_row_advice, require_images
from vlm_finetune.data.index.bad_rows import Problem, listing
from vlm_finetune.data.index.image_finder import MediaFinder, find_images, guess_root, is_relative, save_embedded
from vlm_finetune.data.index.raw_records import read_raw_record
from vlm_finetune.data.layouts import Reading, divided
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.requirements import RowRequirements
from vlm_finetune.data.media.pages import without_fragment
from vlm_finetune.data.row import BadRow, ImageReference, Row
from vlm_finetune.data.sources import Record, Source, exact_json, open_source
from vlm_finetune.utils.cache import copies_folder, trim
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import cache_root
from vlm_finetune.utils.terminal import warn

PROBED_IMAGES = 50


@dataclass
class Reader:
    """Turns a source's records into rows.

    It also works out what only the whole source can show: the image root, and how to read ambiguous values.
    """

    source: Source
    settings: DataSettings
    given_root: Path | None = None
    """The image root that the user gave for this dataset, if any."""
    for_training: bool = True
    """False for prediction, where a record gives one row and its `prediction` is not taken as its answer."""
    purpose: RowRequirements = field(default_factory=RowRequirements)

    @cached_property
    def image_root(self) -> Path | None:
        """Return the folder where the source's relative image paths start, guessed from its first images.

        One folder serves the whole source, so that a missing image is never taken from some other folder.
        """
        if self.given_root:
            return self.given_root
        readings = ((record, reading) for record in self.source.records() for _, reading in self._read(record))
        images = (
            image.source if not _stated_root(record) else b""
            for record, reading in readings
            if isinstance(reading, Reading)
            for image in reading.row.references
        )
        paths = [str(image) for image in islice(images, PROBED_IMAGES) if is_relative(image)]
        return guess_root(paths, self.source.image_roots) if paths else None

    @cached_property
    def _agreed(self) -> dict[str, set[str]]:
        """Return, for each topic, the interpretations that fit every record. See `Agree`.

        This takes a pass over the whole source, so it is computed only when a record is ambiguous.
        """
        agreed: dict[str, set[str]] = {}

        def note(topic: str, forms: set[str]) -> set[str]:
            agreed[topic] = agreed.get(topic, forms) & forms
            return set(forms)

        for record in (self.source.whole or self.source).records():
            list(self._read(record, note))
        return agreed

    def _agree(self, topic: str, forms: set[str]) -> set[str]:
        """Return those of one record's interpretations that also fit all other records."""
        return forms and forms & self._agreed.get(topic, forms)

    def entries(self, record: Record) -> Iterator[tuple[Record, Reading | BadRow]]:
        """Yield each row that a record stands for, or why it is bad, together with its part of the record.

        That part has an image root if the row has a relative path.
        """
        for part, reading in self._read(record):
            if isinstance(reading, Reading) and self.settings.reading_version > 1:
                _refuse_page_zero(part, reading.row)
            if isinstance(reading, Reading) and any(is_relative(media.source) for media in reading.row.references):
                folder, stated = self.source.image_roots[0], _stated_root(part)
                root = self.given_root or (folder / stated if stated else self.image_root or folder)
                part = replace(part, image_root=root)
            yield part, reading

    def group_of(self, record: Record) -> str | None:
        """Return the record's value in --group-column as text, or None if the cell is missing or empty."""
        column = self.settings.group_column
        if not column or not isinstance(record.fields, dict):
            return None
        try:
            value = Cells.of_row(record.fields, self.settings).peek(plain_name(column))
        except BadRow as problem:
            raise UserError(f"--group-column {column} cannot be read in {record.location}: {problem}") from problem
        if value is None:
            return None
        # pandas writes the id 7 as 7.0 in a column that has empty cells.
        return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())

    def _read(self, record: Record, agree: Agree | None = None) -> Iterator[tuple[Record, Reading | BadRow]]:
        """Split a record into its parts, and yield each part with its reading or its problem."""
        try:
            if isinstance(record.fields, BadRow):
                raise record.fields
            if self.settings.collate_fn is not None:  # the user's function reads the record, so no layout does
                roots = [self.given_root] if self.given_root else list(self.source.image_roots)
                yield record, read_raw_record(record.fields, self.settings, roots)
                return
            rows = divided(record.fields, self.settings)
        except BadRow as problem:
            yield record, problem
            return
        is_whole = len(rows) == 1 or not (self.for_training or self.settings.one_row_per_question)
        for number, fields in enumerate(rows[:1] if is_whole else rows, 1):
            part = record if is_whole else Record(f"{record.location} (part {number})", fields)
            try:
                yield part, self.purpose.read(fields, self.settings, self.for_training, agree or self._agree)
            except BadRow as problem:
                yield part, problem


def _refuse_page_zero(record: Record, row: Row) -> None:
    """Stop the whole file at a page 0. Skipping that row would leave all others one page off."""
    for image in (media for media in row.references if isinstance(media, ImageReference)):
        if re.match(r"\s*0+(\D|$)", without_fragment(image.source or "")[1] or image.page or ""):
            raise UserError(
                f"{record.location} asks for page 0, so this file seems to count pages from 0. "
                "Add 1 to every page, in the file or with a --transform."
            )


def _stated_root(record: Record) -> str | None:
    """Return the record's `image_root` column, if it has one."""
    root = record.fields.get(IMAGE_ROOT) if isinstance(record.fields, dict) else None
    return root if isinstance(root, str) else None


def open_reader(name: str, split: str | None, settings: Settings, image_root: str | None = None) -> Reader:
    """Open a dataset, and return a reader for its rows.

    --image-root is the only root for the dataset that it was given for. For other datasets, it is one more folder to
    try.
    """
    data = settings.data
    source = open_source(name, split, data, cache_root(settings.fast.cache_dir))
    image_root = image_root or (data.eval_image_root if name == data.eval_dataset else None)
    image_root = image_root or (data.image_root if name == data.dataset else None)
    given = Path(image_root).expanduser().absolute() if image_root else None
    if given and not given.is_dir():
        raise UserError(f"The image root {image_root} is not a folder. Fix --image-root.")
    others = [Path(root).expanduser().absolute() for root in (data.image_root, data.shared_image_root) if root]
    source = replace(source, image_roots=(*source.image_roots, *others, Path.cwd()))
    return Reader(source, data, given, purpose=RowRequirements.of(settings.objective))


@contextmanager
def open_finder(reader: Reader, cache: Path, decodes: bool) -> Iterator[MediaFinder]:
    """Give a finder for a source's images and videos, and keep its cached copies from being evicted meanwhile."""
    with copies_folder(cache, (reader.source.whole or reader.source).name) as copies:
        yield MediaFinder(reader.settings, cache, decodes, copies)


def read_rows(
    name: str,
    split: str | None,
    settings: Settings,
    *,
    check: Callable[[Row], object] | None = None,
    decode: bool = False,
    image_root: str | None = None,
    expects_images: bool = False,
    is_scored: bool = False,
    on_row: Callable[[int], object] | None = None,
) -> Iterator[tuple[Record, Row]]:
    """Yield each good row of a dataset with its record. Rows need no answers.

    Bad rows are reported together at the end: as a UserError, or as a warning under --skip-bad-rows.

    Args:
        check: Called with each row. It may raise BadRow.
        decode: Whether to decode each image, so that a damaged one makes a bad row.
        expects_images: Whether to complain if no row has an image.
        is_scored: Whether to read the answers as training and evaluation do.
        on_row: Called before a row is yielded, with its position in the source. Bad, blank and dropped rows have
            positions too.
    """
    reader = replace(open_reader(name, split, settings, image_root), for_training=is_scored)
    problems, count, has_images, cache = [], 0, False, cache_root(settings.fast.cache_dir)
    with open_finder(reader, cache, decode) as finder:
        records = _with_positions(reader.source)
        entries = ((position, *entry) for position, whole in records for entry in reader.entries(whole))
        for position, record, reading in entries:
            try:
                row = find_images(record, reading, finder)
                if is_scored:
                    row = replace(row, group=reader.group_of(record))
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
    """Yield each record with the position, from 0, of the row of the user's data that it comes from."""
    position = -1
    for record in source.records():
        if not record.is_added:
            position += record.skipped_before + 1
        yield position, record


def no_rows(source: Source) -> UserError:
    """Return the error for a source that gave no records."""
    if source.transform_counts and source.transform_counts.dropped:
        return UserError(f"--transform dropped every record of {source.name}. It must return a record to keep it.")
    return UserError(f"The dataset {source.name} has no rows. Check the file, and any slice in --split.")


def json_line(record: Record, output: Path, **added: Any) -> str:
    """Return a record's columns and the `added` ones as a line of the JSON Lines file `output`.

    That file can be read back as a dataset: embedded images are saved beside it, and the image root is recorded.
    """
    assert isinstance(record.fields, dict), "a record that was read has fields"
    output = output.absolute()
    fields = _without_embedded(record.fields, output.with_name(f"{output.stem}_images"))
    if record.image_root and (IMAGE_ROOT in fields or record.image_root.resolve() != output.parent.resolve()):
        fields[IMAGE_ROOT] = str(record.image_root.resolve())
    # An unread column may contain half of a character, which only its JSON escape can carry.
    return exact_json.dump(fields | added).encode(errors="backslashreplace").decode() + "\n"


def _without_embedded(value: Any, folder: Path) -> Any:
    """Save each embedded image or video in `folder`, and return the value with paths in their place."""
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

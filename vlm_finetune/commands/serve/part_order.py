"""Puts a request's image and question in the order that the run was trained on."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.index.reading import open_reader
from vlm_finetune.data.layouts import PLAIN_LAYOUTS, Reading
from vlm_finetune.data.row import Row, Text, Tools, Turn
from vlm_finetune.runs.provenance import images_come_first
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn

_SAMPLED_RECORDS = 200


def trained_with_images_first(run: SavedRun) -> bool | None:
    """True or False for a run on plain columns that had one order. None where a request keeps its own order."""
    if run.is_bare or not run.spec.reads_images:
        return None
    if run.provenance and run.provenance.layouts is not None:
        return run.provenance.images_first if _has_plain(run.provenance.layouts) else None
    # Runs of version 0.1 did not record it.
    if readings := _sample_of_training_rows(run):
        is_plain = _has_plain(reading.layout for reading in readings)
        return images_come_first(reading.row for reading in readings) if is_plain else None
    warn(
        "The run does not record whether its rows had the image or the text first, and its dataset is not on this "
        "machine. Requests keep their order, so send the parts as they were in training."
    )
    return None


def in_training_order(row: Row, images_first: bool | None) -> Row:
    """Swap the text and the images of each user turn that has them the other way round. Interleaved parts stay."""
    if images_first is None:
        return row
    return replace(row, turns=tuple(_reordered(turn, images_first) for turn in row.turns))


def _reordered(turn: Turn, images_first: bool) -> Turn:
    tools = tuple(part for part in turn.parts if isinstance(part, Tools))
    shown = (part for part in turn.parts if not isinstance(part, Tools) and part != Text(""))
    stretches = [tuple(parts) for _, parts in groupby(shown, lambda part: isinstance(part, Text))]
    if turn.role != "user" or len(stretches) != 2 or isinstance(stretches[0][0], Text) != images_first:
        return turn
    return replace(turn, parts=(*stretches[1], *stretches[0], *tools))


def _has_plain(layouts: Iterable[str]) -> bool:
    return any(layout in PLAIN_LAYOUTS for layout in layouts)


def _sample_of_training_rows(run: SavedRun) -> list[Reading]:
    """The first rows of each dataset. Empty unless all are local files, since starting a server downloads no data."""
    readings = []
    for data in (ingredient.data for ingredient in mix_components(run.settings.data)):
        try:
            if not (data.dataset and Path(data.dataset).expanduser().exists()):
                return []
            reader = open_reader(data.dataset, data.split, replace(run.settings, data=data))
            for record in islice(reader.source.records(), _SAMPLED_RECORDS):
                readings += [reading for _, reading in reader.entries(record) if isinstance(reading, Reading)]
        except (UserError, OSError):
            return []
    return readings

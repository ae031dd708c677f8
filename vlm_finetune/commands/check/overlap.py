"""Finds the validation rows that are linked to trained rows, of this run or of the runs behind --init-from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vlm_finetune.data.holding_out import earlier_record
from vlm_finetune.data.index.seen import Overlap, Seen
from vlm_finetune.data.linked_rows import Link
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.utils.terminal import counted

EXAMPLES = 5
_SHARED = {
    Link.IMAGE: "the same image",
    Link.NEAR_COPY: "a near copy of an image",
    Link.DOCUMENT: "the same PDF or TIFF",
    Link.PROMPT: "the same prompt",
    Link.GROUP: "the same value in --group-column",
}


def trained_rows(data: FinetuneDataModule) -> Seen:
    """Return a record of the training rows, and of the rows of every run that led to the starting weights.

    A short run decodes only the images that its steps take, so near copies are found of those images alone.
    """
    train, settings = data.splits[0], data.settings
    used = Split(train.index, np.unique(data.sampler.rows_used(data.total_steps)))
    return Seen.of(train.links(settings), used.links(settings)) | earlier_record(settings.model.init_from).trained


def validation_overlap(data: FinetuneDataModule) -> Overlap | None:
    """Return which validation rows are linked to trained rows, or None if the run has no validation rows."""
    validation = data.splits[1]
    return None if validation is None else trained_rows(data).overlap(validation.links(data.settings))


def seen_validation_locations(data: FinetuneDataModule) -> set[str]:
    """Return the locations of the validation rows that are linked to trained rows."""
    validation, overlap = data.splits[1], validation_overlap(data)
    return validation.locations(overlap.rows) if validation and overlap else set()


def overlap_statistics(data: FinetuneDataModule) -> dict[str, Any] | None:
    """Return what the validation rows share with trained rows, as `images_in_both` of `check --json`."""
    validation, overlap = data.splits[1], validation_overlap(data)
    if validation is None or overlap is None:
        return None
    paths: dict[str, str] = {}
    for row in map(validation.index.row, validation.numbers[overlap.rows]):
        paths = {image.digest: image.path for image in row.all_images if image.digest in overlap.images} | paths
        if len(paths) >= EXAMPLES:
            break
    return {
        "images": len(overlap.images),
        "validation_rows": int(overlap.rows.sum()),
        "examples": list(reversed(paths.values()))[:EXAMPLES],
        "rows_by_link": {kind.name.lower(): int((overlap.links == kind).sum()) for kind in Link},
    }


def overlap_facts(data: FinetuneDataModule) -> Iterator[tuple[str, str]]:
    """Yield the plan's lines about validation rows that training sees, and about held-out rows that it uses."""
    (train, validation), settings = data.splits, data.settings
    start = settings.model.init_from
    earlier = earlier_record(start)
    overlap = validation_overlap(data)
    if validation is not None and overlap is not None:
        text = _in_words(validation, overlap)
        earlier_rows = int(earlier.trained.overlap(validation.links(settings)).rows.sum())
        if earlier_rows:
            text += f" --init-from {start} has trained on {earlier_rows:,} of them."
        yield "Overlap", text
    held_out = Seen(earlier.held_out.link_names - earlier.trained.link_names)
    released = int(held_out.overlap(train.links(settings)).rows.sum()) if held_out.link_names else 0
    if released:
        advice = "" if settings.data.val_fraction else " To keep them out, pass --val-fraction."
        yield "Note", f"This run trains on {counted(released, 'row')} that --init-from {start} held out.{advice}"


def _in_words(validation: Split, overlap: Overlap) -> str:
    """Return a sentence that says how many validation rows are linked to trained rows, and by what."""
    if not overlap.rows.any():
        return "none between the validation rows and the trained rows"
    counts = {kind: int((overlap.links == kind).sum()) for kind in Link}
    causes = ", ".join(f"{count:,} by {_SHARED[kind]}" for kind, count in counts.items() if count)
    first = validation.index.row(validation.numbers[overlap.rows][0]).location
    return (
        f"Training also sees {overlap.rows.sum():,} of the {counted(len(validation), 'validation row')} ({causes}), "
        f"first {first}. Validation scores will be too good."
    )

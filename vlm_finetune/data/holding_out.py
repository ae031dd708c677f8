"""Chooses the rows that --val-fraction holds out, so that no validation row is linked to a trained one."""

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.data.index.links import RowLinks
from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.data.index.seen import BUILT_IN_READER, SplitRecord
from vlm_finetune.data.linked_rows import Link, linked_groups
from vlm_finetune.data.sampler import random_state
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.user_code import code_identity

Marks = NDArray[np.bool_]

_CAUSES = {
    Link.IMAGE: "they share images",
    Link.NEAR_COPY: "their images are near copies of each other",
    Link.DOCUMENT: "they show pages of the same PDF or TIFF",
    Link.PROMPT: "they have no image and share their prompt",
    Link.GROUP: "they have the same value in --group-column",
}
_NAME_THE_ROWS = (
    "name the validation rows yourself: with --eval-dataset, or with slices such as "
    "--split 'train[:90%]' --eval-split 'train[90%:]'"
)


def held_out_rows(rows: RowLinks, sizes: list[int], fractions: list[float], settings: Settings) -> Marks:
    """Return True for each row that is to be a validation row. Linked rows always land on the same side.

    The rows of the datasets follow each other in `rows`. `sizes` and `fractions` have one item for each dataset.
    """
    if settings.data.split_version == 1:
        groups = linked_groups(len(rows.rows), *rows.index.images_of(rows.rows))
        held = draw_groups(groups, sizes, fractions, settings.seed)
        if not held.any():
            raise UserError(_one_group_message(rows, [Link.IMAGE]))
        return held
    groups = rows.groups()
    if len(np.unique(groups)) == 1:
        raise UserError(_one_group_message(rows, _needed_links(rows)))
    was_trained, was_held = _earlier_sides(rows, settings)
    trained = np.isin(groups, groups[was_trained])
    kept = np.isin(groups, groups[was_held]) & ~trained
    # Holding out a group with most of a dataset's rows would leave little to train on.
    trained |= np.isin(groups, _dominant_groups(groups, sizes)) & ~kept
    held = draw_groups(groups, sizes, fractions, settings.seed, trained, kept)
    if not held.any():
        raise UserError(_nothing_to_draw_message(settings, bool(was_trained.any())))
    if held.all():
        raise UserError(
            f"--init-from {settings.model.init_from} held out all of these rows, so none is left to train on. "
            "Add other rows, or drop --val-fraction to train on these."
        )
    return held


def draw_groups(
    groups: Numbers,
    sizes: list[int],
    fractions: list[float],
    seed: int,
    trained: Marks | None = None,
    kept: Marks | None = None,
) -> Marks:
    """Mark the rows of about a fraction of each dataset's groups. Saved runs rely on this draw staying the same.

    A group that spans several datasets goes to the side that the first of them gives it. The groups marked `trained`
    are never held out, and those marked `kept` always are. The fraction then applies to the other groups.
    """
    held, is_fixed = np.zeros((2, len(groups)), dtype=bool)
    if trained is not None and kept is not None:
        held[groups[kept]], is_fixed[groups[trained | kept]] = True, True
    decided = is_fixed.copy()
    for dataset_groups, fraction in zip(_by_dataset(groups, sizes), fractions, strict=True):
        if not fraction:
            continue
        labels = np.unique(dataset_groups)
        free, fixed_sides = labels[~is_fixed[labels]], held[labels[is_fixed[labels]]]
        # Each side gets at least one group, unless it already has a fixed one.
        least, most = int(not fixed_sides.any()), len(free) - int(fixed_sides.all())
        wanted = min(max(round(fraction * len(free)), least), most) - int(held[free].sum())
        drawn = free[np.argsort(random_state(seed).permutation(len(free)))]
        held[drawn[~decided[drawn]][: max(wanted, 0)]], decided[labels] = True, True
    return held[groups]


def earlier_record(init_from: str | None) -> SplitRecord:
    """Return what the runs behind --init-from trained on and held out. It is empty where nothing is known."""
    start = InitSource.find(init_from) if init_from else None
    return SplitRecord.read(start.run, start.sources.get("trained_on", [])) if start and start.run else SplitRecord()


def reader_of(settings: Settings) -> str:
    """Return a name for the code that turns this run's records into rows."""
    reader = BUILT_IN_READER if settings.data.collate_fn is None else "collate_fn"
    transform = settings.data.transform
    return reader if transform is None else f"{reader} after {code_identity(transform)}"


def _earlier_sides(rows: RowLinks, settings: Settings) -> tuple[Marks, Marks]:
    """Mark the rows that an earlier run may have trained on, and those that it held out."""
    init_from = settings.model.init_from
    if not init_from:
        return np.zeros(len(rows.rows), dtype=bool), np.zeros(len(rows.rows), dtype=bool)
    earlier = earlier_record(init_from)
    held_digests = set(InitSource.find(init_from).sources.get("held_out") or [])  # Older runs have only these.
    has_held_digest = np.array([digest in held_digests for digest in rows.index.row_digests(rows.rows)])
    was_trained, was_held = earlier.trained.overlap(rows).rows, earlier.held_out.overlap(rows).rows | has_held_digest
    if earlier.trained.link_names and earlier.readers != {reader_of(settings)}:
        # A row without an image is known only by its prompt, and the earlier run may have seen it with another one.
        was_trained |= (rows.index.facts["image_count"][rows.rows] == 0) & ~was_held
    return was_trained, was_held


def _by_dataset(groups: Numbers, sizes: list[int]) -> list[Numbers]:
    return np.split(groups, np.cumsum(sizes)[:-1])


def _dominant_groups(groups: Numbers, sizes: list[int]) -> list[int]:
    """Return the groups that have more than half of the rows of a dataset."""
    dominant = []
    for dataset_groups in _by_dataset(groups, sizes):
        labels, counts = np.unique(dataset_groups, return_counts=True)
        dominant += labels[2 * counts > len(dataset_groups)].tolist()
    return dominant


def _needed_links(rows: RowLinks) -> list[Link]:
    """Return kinds of link that are enough to make one group of all rows, and of which none can be left out."""
    needed = list(Link)
    for kind in reversed(Link):
        others = [other for other in needed if other != kind]
        if len(np.unique(rows.groups(tuple(others)))) == 1:
            needed = others
    return needed


def _one_group_message(rows: RowLinks, links: list[Link]) -> str:
    """Return the error message for data whose rows are all linked to each other by these kinds of link."""
    if len(rows.rows) == 1:
        return "--val-fraction needs more than one row. Add rows, or pass --eval-dataset."
    causes = " or ".join(_CAUSES[kind] for kind in links)
    if Link.IMAGE in links:
        images, _ = rows.index.images_of(rows.rows)
        causes += f" (the most frequent image is {rows.index.image_file(int(np.bincount(images).argmax())).path})"
    advice = "Choose a --group-column with more values" if Link.GROUP in links else "Add rows that are not linked"
    return (
        f"--val-fraction keeps linked rows on one side, and all {len(rows.rows):,} rows are linked: {causes}. "
        f"{advice}, or {_NAME_THE_ROWS}."
    )


def _nothing_to_draw_message(settings: Settings, was_trained: bool) -> str:
    """Return the error message for data that has several groups, of which none may be held out."""
    if was_trained:
        return (
            f"--val-fraction finds no rows to hold out, because --init-from {settings.model.init_from} has trained "
            "on these rows or on rows that are linked to them. (If it had another transform or collate_fn, every row "
            "without an image counts as such a row.) Add new rows, pass --eval-dataset with rows that it has not seen, "
            "or drop --val-fraction."
        )
    return (
        "--val-fraction finds no rows to hold out, because all rows of each dataset are linked by their images, "
        f"prompts or groups. Add rows that are not linked, or {_NAME_THE_ROWS}."
    )

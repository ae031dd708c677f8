"""Chooses the rows that `evaluate` scores a run on, and finds out which of them the run was trained on."""

from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.config.run_flags import ANSWERING
from vlm_finetune.config.section import INDEX
from vlm_finetune.config.sharing import is_hub_id
from vlm_finetune.data.index.reading import open_reader
from vlm_finetune.data.index.recognition import require_group_column
from vlm_finetune.data.index.seen import SplitRecord
from vlm_finetune.data.sources import BUILTINS
from vlm_finetune.data.sources.webdataset import shards_matching
from vlm_finetune.data.splits import Split, checked, load_candidates, load_split, load_splits, load_training_datasets
from vlm_finetune.runs.checkpoint_io import DamagedCheckpoint, read_manifest
from vlm_finetune.runs.provenance import Provenance, row_digests
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.terminal import counted, warn

_ADVICE = "Pass --dataset, with rows that it was not trained on."


def rows_to_score(run: SavedRun, dataset: str | None) -> tuple[Split, str]:
    """Return the rows to score, and words that say which they are. Without `dataset`, these are the validation rows."""
    dataset = dataset and run.name_of(dataset)
    settings, data, split = run.settings_for(dataset), run.settings.data, run.flags.get("split")
    if not dataset and (split or (not data.mix and (data.eval_dataset or data.eval_split))):
        # The rows have a name, so the training rows need not be read. They may no longer exist.
        dataset, split = data.eval_dataset or data.dataset, split or data.eval_split
    elif dataset and not split and dataset == settings.data.dataset:
        # Training refuses to validate on a dataset's only split. Here it was asked for, and the overlap is reported.
        split = "train" if open_reader(dataset, None, settings).source.split == "train" else None
    if dataset:
        rows, description = _named_rows(run, settings, dataset, split)
    else:
        rows, description = _validation_rows(run, settings)
    if column := run.flags.get("group_column"):
        require_group_column([rows.index], replace(data, mix=None, group_column=column))
    return rows, description


def seen_locations(run: SavedRun, rows: Split) -> set[str] | None:
    """Return the locations of the rows that the run's training has seen, or None if the run has no record of that.

    A row counts as in the plan of `train`: by its images, near copies of them, its document, its prompt or its group.
    """
    if run.provenance is None:
        return None
    trained = SplitRecord.read(run.folder.path, run.provenance.trained_on).trained
    return rows.locations(trained.overlap(rows.links(run.settings)).rows)


def rows_chosen_on(run: SavedRun, rows: Split) -> int:
    """Count those of the rows by whose score `tune` chose this run among others."""
    chosen_on = set((run.provenance and run.provenance.chosen_on) or ())
    return sum(digest in chosen_on for digest in row_digests(rows))


def training_rows(run: SavedRun) -> Split:
    """Read the rows that the run was trained on again. Raises `UserError` unless they are surely the same rows."""
    if run.is_bare:
        raise UserError(f"{run.folder.path} is not a run folder, so its training rows are unknown.")
    if "data.collate_fn" in run.saved_code:
        raise UserError("The run was trained with a collate_fn, so its training answers are unknown.")
    settings, recorded = run.training_settings(), _recorded_digest(run)
    datasets = [component.data for component in mix_components(settings.data)]
    held_out = run.provenance and run.provenance.held_out
    if recorded is None or (held_out is None and any(data.val_fraction for data in datasets)):
        raise UserError("The run has no record by which its training rows could be recognised.")
    for name in (str(data.dataset) for data in datasets):
        path = Path(name).expanduser()
        if not (name in BUILTINS or path.exists() or shards_matching(path) or is_hub_id(name)):  # nothing is downloaded
            raise UserError(f"It needs the training rows, and {name} is not on this machine.")
    try:
        whole = load_training_datasets(run.encoder, settings)
    except UserError as error:
        raise UserError(f"The training rows cannot be read: {first_line(error)}") from error
    if whole.index.summary["digest"] != recorded:
        raise UserError("The training data has changed since the run read it.")
    return whole.subset(whole.numbers[~np.isin(row_digests(whole), held_out or [])])


def _named_rows(run: SavedRun, settings: Settings, dataset: str, split: str | None) -> tuple[Split, str]:
    """Return all rows of one split of a dataset, and their description."""
    rows, data = load_split(dataset, split, run.encoder, settings), run.settings.data
    if not data.mix and dataset == data.dataset and data.split == (split or _default_split(settings, dataset)):
        _warn_if_changed(run, rows, dataset)
    return rows, f"{dataset} ({split})" if split else dataset


def _default_split(settings: Settings, dataset: str) -> str:
    """Return the split that is read when none is named. A plain file has no splits, and counts as "train"."""
    return open_reader(dataset, None, settings).source.split or "train"


def _validation_rows(run: SavedRun, settings: Settings) -> tuple[Split, str]:
    """Return the rows that the run validated on, from all its datasets, and their description."""
    datasets = mix_components(settings.data)
    validated = [dataset for dataset in datasets if dataset.data.has_validation]
    if not validated:
        raise UserError(f"{run.title} had no validation rows. {_ADVICE}")
    name = " + ".join(dataset.name if settings.data.mix else str(dataset.data.dataset) for dataset in validated)
    is_drawn = any(dataset.data.val_fraction for dataset in datasets)
    if is_drawn and run.provenance:
        candidates = load_candidates(run.encoder, settings)
        if not any(dataset.data.eval_dataset or dataset.data.eval_split for dataset in datasets):
            _warn_if_changed(run, candidates, name)  # The candidates are then the very rows that training read.
        rows, description = _held_out(candidates, run, run.provenance, name)
        return checked(rows, settings), description
    train, validation = load_splits(run.encoder, settings, is_finished=True)
    assert validation is not None, "a dataset with validation rows gives rows or raises"
    _warn_if_changed(run, train, name)
    if is_drawn:
        return validation, f"the share of {name} that the run's seed draws now"
    return validation, f"the validation rows of {name}"


def _held_out(whole: Split, run: SavedRun, provenance: Provenance, name: str) -> tuple[Split, str]:
    """Find the held-out rows by their content, since the seed draws other rows from a file that has changed."""
    recorded = provenance.held_out or []
    numbers_by_digest = defaultdict[str, deque[int]](deque)
    for number, digest in enumerate(row_digests(whole)):
        numbers_by_digest[digest].append(number)
    numbers = [numbers_by_digest[digest].popleft() for digest in recorded if numbers_by_digest[digest]]
    if len(numbers) < len(recorded):
        lost = f"{len(recorded) - len(numbers):,} of the {counted(len(recorded), 'row')} that training held out"
        instead = "The others are scored." if numbers else "Only rows that training surely did not see are scored."
        warn(f"{name} no longer has {lost}, or a flag changes how they are read. {instead}")
    if numbers:
        share = "the share" if len(numbers) == len(recorded) else f"{len(numbers):,} of the {len(recorded):,} rows"
        return whole.subset(np.array(numbers)), f"{share} of {name} that training held out"
    record, links = SplitRecord.read(run.folder.path, provenance.trained_on), whole.links(run.settings)
    unseen = ~record.trained.overlap(links).rows
    if record.held_out.link_names:
        # A trained row is not recognised once its prompt or its image is read in another way. So a row counts only
        # if it shares an image, a document, a prompt or a group with the held-out rows.
        unseen &= record.held_out.overlap(links).rows
    elif unseen.all():  # An older run has no such record. If no trained row is recognised, any row may be one.
        unseen[:] = False
    if not unseen.any():
        raise UserError(f"{name} has changed, and the rows that the run held out cannot be found in it. {_ADVICE}")
    return whole.subset(whole.numbers[unseen]), f"the rows of {name} that training did not see"


def _warn_if_changed(run: SavedRun, rows: Split, name: str) -> None:
    """Warn if the run's training data, which `rows` was just read from, has another digest than the run recorded."""
    if "data.collate_fn" in run.saved_code:  # Its digest covers the whole raw records, which are not read here.
        return
    recorded = _recorded_digest(run)
    if recorded not in (None, rows.index.summary["digest"]) and not _is_read_in_another_way_on_purpose(run):
        warn(
            f"The rows of {name} differ from those that {run.folder.path} read in training. Either the data has "
            "changed, or this version of vlm-finetune reads it in another way. Run `check` on it to see the rows."
        )


def _recorded_digest(run: SavedRun) -> str | None:
    """Return the digest of the training data that the run has recorded anywhere, or None if it has not."""
    if run.is_bare:
        return None
    if digest := (run.provenance and run.provenance.rows_digest) or SplitRecord.read(run.folder.path, []).drawn_from:
        return digest
    for step in reversed(run.folder.checkpoint_steps()):
        try:
            state = read_manifest(run.folder.checkpoint(step))["state"]
            return str(state["vlm_finetune_identity"]["--dataset"]["content"])
        except (DamagedCheckpoint, KeyError):
            continue
    return None


def _is_read_in_another_way_on_purpose(run: SavedRun) -> bool:
    """Return whether a flag such as --prompt, or another objective than the run's, explains a changed digest."""
    has_flag = any(flag.keyword in run.flags and INDEX in flag.about.affects for flag in ANSWERING)
    trained_for, read_for = saved_settings(run.folder.recipe).objective, run.settings.objective
    return has_flag or (trained_for.name, trained_for.rewards) != (read_for.name, read_for.rewards)

"""The rows that a run is scored on."""

from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from vlm_finetune.commands.evaluate.older_runs import warn_of_new_reading
from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.index.reading import open_reader
from vlm_finetune.data.index.recognition import require_group_column
from vlm_finetune.data.index.seen import Seen, SplitRecord
from vlm_finetune.data.splits import Split, checked, load_candidates, load_split, load_splits
from vlm_finetune.runs.provenance import Provenance, row_digests
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import counted, warn

_MEND = "Pass --dataset, with rows that it was not trained on."


def rows_to_score(run: SavedRun, dataset: str | None) -> tuple[Split, str]:
    """Return the rows to score, and words that say which they are."""
    rows, description = _find_rows(run, dataset)
    if column := run.flags.get("group_column"):
        require_group_column([rows.index], replace(run.settings.data, mix=None, group_column=column))
    return rows, description


def seen_locations(run: SavedRun, rows: Split) -> set[str] | None:
    """Return the locations of the rows that the run's training has seen, or None if the run has no record of that.

    A row counts as in the plan of `train`: by its images, near copies of them, its document, its prompt or its group.
    """
    if run.provenance is None:
        return None
    return rows.locations(_trained_rows(run, run.provenance).overlap(rows.links(run.settings)).rows)


def _trained_rows(run: SavedRun, provenance: Provenance) -> Seen:
    return SplitRecord.read(run.folder.path, provenance.trained_on).trained


def _find_rows(run: SavedRun, dataset: str | None) -> tuple[Split, str]:
    dataset = dataset and run.name_of(dataset)
    settings, data, split = run.settings_for(dataset), run.settings.data, run.flags.get("split")
    if data.mix and not dataset and not split:
        return _of_mix(run, settings)
    if not dataset and (split or data.eval_dataset or data.eval_split):
        dataset, split = data.eval_dataset or data.dataset, split or data.eval_split
    elif dataset and not split and dataset == settings.data.dataset:
        # Training refuses to validate on a dataset's only split. Here it was asked for, and the overlap is reported.
        split = "train" if open_reader(dataset, None, settings).source.split == "train" else None
    if dataset:
        warn_of_new_reading(run, (rows := load_split(dataset, split, run.encoder, settings)).index)
        return rows, dataset + (f" ({split})" if split else "")
    if not data.val_fraction:
        raise UserError(f"{run.folder.path} had no validation rows. {_MEND}")
    if run.provenance:
        warn_of_new_reading(run, (candidates := load_candidates(run.encoder, settings)).index)
        rows, description = _held_out(candidates, run, run.provenance, str(data.dataset))
        return checked(rows, settings), description
    drawn = load_splits(run.encoder, settings)[1]
    assert drawn is not None, "--val-fraction gives rows or raises"
    warn_of_new_reading(run, drawn.index)
    return drawn, f"the share of {data.dataset} that the run's seed draws now"


def _of_mix(run: SavedRun, settings: Settings) -> tuple[Split, str]:
    if run.provenance and run.provenance.held_out:
        datasets = mix_components(settings.data)
        names = [each.name for each in datasets if each.data.has_validation]
        rows, description = _held_out(load_candidates(run.encoder, settings), run, run.provenance, " + ".join(names))
        return checked(rows, settings), description
    if not (validation := load_splits(run.encoder, settings)[1]):
        raise UserError(f"{run.folder.path} had no validation rows. {_MEND}")
    return validation, f"the validation rows of {' + '.join(validation.parts)}"


def _held_out(whole: Split, run: SavedRun, provenance: Provenance, name: str) -> tuple[Split, str]:
    """Find the held-out rows by their content, since the seed draws other rows from a file that has changed."""
    places, recorded = defaultdict[str, deque[int]](deque), provenance.held_out or []
    for number, digest in enumerate(row_digests(whole)):
        places[digest].append(number)
    numbers = [places[digest].popleft() for digest in recorded if places[digest]]
    if len(numbers) < len(recorded):
        lost = f"{len(recorded) - len(numbers):,} of the {counted(len(recorded), 'row')} that training held out"
        instead = "The others are scored." if numbers else "The rows that training did not see are scored."
        warn(f"{name} no longer has {lost}, or a flag changes how they are read. {instead}")
    if numbers:
        share = "the share" if len(numbers) == len(recorded) else f"{len(numbers):,} of the {len(recorded):,} rows"
        return Split(whole.index, np.array(numbers)), f"{share} of {name} that training held out"
    unseen = ~_trained_rows(run, provenance).overlap(whole.links(run.settings)).rows
    if unseen.all() or not unseen.any():  # where no trained row is recognised, any row may be one
        raise UserError(f"{name} has changed, and the rows that the run held out cannot be found in it. {_MEND}")
    return Split(whole.index, whole.numbers[unseen]), f"the rows of {name} that training did not see"

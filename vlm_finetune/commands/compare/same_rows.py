"""Finds one set of rows for all compared runs. Each run reads them with its own prompt and image budget."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from vlm_finetune.commands.evaluate.rows import rows_to_score
from vlm_finetune.config.mix import mix_components
from vlm_finetune.data.boxes import Boxes
from vlm_finetune.data.row import MediaFile, Row, VideoFile
from vlm_finetune.data.splits import Split, load_candidates
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import warn

_FILE_NAME = re.compile(r".*[/\\]")


def same_rows(runs: Sequence[SavedRun], dataset: str | None) -> tuple[list[Split], str]:
    """Return one split for each run, all with the same rows in the same order, and a description of those rows.

    Without `dataset`, these are the validation rows of the first run that had any.
    """
    owner = owner_of_rows(runs, dataset)
    wanted, description = rows_to_score(owner, dataset)
    splits = [wanted if run is owner else _read_by(run, owner, dataset) for run in runs]
    positions = [_by_content(split) for split in splits]
    owner_keys = positions[[run is owner for run in runs].index(True)]
    keys = [key for key in owner_keys if all(key in position_of for position_of in positions)]
    if not keys:
        raise UserError(
            f"The runs do not read the same rows from {description}. Name their columns with --image-column, "
            "--question-column and --answer-column, or pass another --dataset."
        )
    if len(keys) < len(wanted):
        warn(f"Only {len(keys):,} of the {len(wanted):,} rows are read alike by all runs. The others are left out.")
    aligned = [
        Split(split.index, split.numbers[[position_of[key] for key in keys]])
        for split, position_of in zip(splits, positions, strict=True)
    ]
    return aligned, description


def owner_of_rows(runs: Sequence[SavedRun], dataset: str | None) -> SavedRun:
    """Return the run that decides which rows are scored. Without `dataset`, it is the first with validation rows."""
    return runs[0] if dataset else next(filter(_validates, runs), runs[0])


def _validates(run: SavedRun) -> bool:
    datasets = (component.data for component in mix_components(run.settings.data))
    return any(data.has_validation for data in datasets)


def _read_by(run: SavedRun, owner: SavedRun, dataset: str | None) -> Split:
    """Return the rows of the run `owner` as `run` reads them, or the whole dataset from which they were drawn."""
    data, given = owner.settings.data, run.flags
    if owner.settings.objective.needs.row_kind == "pair":
        # The rows are read as pairs, even if this run was trained on only one side of them.
        sides = replace(run.settings.data, answer_column=data.answer_column, rejected_column=data.rejected_column)
        objective = run.settings.objective.reading_pairs()
        run = replace(run, settings=replace(run.settings, data=sides, objective=objective))
    if dataset:
        return rows_to_score(run, dataset)[0]
    if data.mix and not given.get("split"):
        return _of_mix(run, owner)
    is_drawn = not (given.get("split") or data.eval_dataset or data.eval_split)
    ours = run.provenance and run.provenance.held_out
    theirs = owner.provenance and owner.provenance.held_out
    if is_drawn and ours and ours == theirs and run.settings.data.dataset == data.dataset:
        return rows_to_score(run, None)[0]  # this avoids decoding every training image
    has_eval_dataset = data.eval_dataset not in (None, data.dataset)
    where = {
        "split": data.split if is_drawn else data.eval_split,
        "dataset_config": data.eval_config if has_eval_dataset else data.config,
        "image_root": (data.eval_dataset and data.eval_image_root) or (None if has_eval_dataset else data.image_root),
    }
    run_data = replace(run.settings.data, skip_bad_rows=run.settings.data.skip_bad_rows or data.skip_bad_rows)
    reader = replace(run, settings=replace(run.settings, data=run_data), flags=where | dict(given))
    return rows_to_score(reader, data.eval_dataset or data.dataset)[0]


def _of_mix(run: SavedRun, owner: SavedRun) -> Split:
    """Return all rows of the run `owner`'s datasets that could be its validation rows, as `run` reads them."""
    run, owner = run.without_shared_question(), owner.without_shared_question()
    prompting = {name: getattr(run.settings.data, name) for name in ("system", "tools", "train_on", "prompt_first")}
    data = replace(owner.settings.data, prompt=run.settings.data.prompt or owner.settings.data.prompt, **prompting)
    reader = replace(run, settings=replace(run.settings, data=data))
    return load_candidates(run.encoder, reader.settings_for(None))


def _by_content(split: Split) -> dict[Hashable, int]:
    """Map a key of each row's content to its position.

    The key leaves out the folder and the prompt, because runs may spell the folder differently and have other prompts.
    """
    positions, copies = dict[Hashable, int](), Counter[Hashable]()
    for position, row in enumerate(split.rows()):
        key = _FILE_NAME.sub("", row.location), tuple(map(_media_key, row.images)), _answer_key(row)
        copies[key] += 1
        positions[key, copies[key]] = position
    return positions


def _media_key(image: MediaFile) -> Hashable:
    """Return a key for an image or a clip that is equal in all runs. A clip's digest depends on the run's frames."""
    return image.seconds if isinstance(image, VideoFile) else image.digest


def _answer_key(row: Row) -> Hashable:
    """Return a key for a row's answer that is equal in all runs, though each model writes boxes in its own way."""
    parts = row.turns[-1].parts
    if not any(isinstance(part, Boxes) for part in parts):
        return row.answer
    return tuple(tuple(box.corners for box in part.boxes) if isinstance(part, Boxes) else part for part in parts)

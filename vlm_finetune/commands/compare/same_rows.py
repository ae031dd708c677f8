"""One set of rows, which each run reads with its own prompt, system turn and image budget."""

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
    """By default, the validation rows of the first run that had any. With words that say which they are."""
    owner = owner_of_rows(runs, dataset)
    wanted, description = rows_to_score(owner, dataset)
    splits = [wanted if run is owner else _read_by(run, owner, dataset) for run in runs]
    numbers = [_by_content(split) for split in splits]
    keys = [key for key in numbers[[run is owner for run in runs].index(True)] if all(key in own for own in numbers)]
    if not keys:
        raise UserError(
            f"The runs do not read the same rows from {description}. Name their columns with --image-column, "
            "--question-column and --answer-column, or pass another --dataset."
        )
    if len(keys) < len(wanted):
        warn(f"Only {len(keys):,} of the {len(wanted):,} rows are read alike by all runs. The others are left out.")
    chosen = [split.numbers[[own[key] for key in keys]] for split, own in zip(splits, numbers, strict=True)]
    return [Split(split.index, own) for split, own in zip(splits, chosen, strict=True)], description


def owner_of_rows(runs: Sequence[SavedRun], dataset: str | None) -> SavedRun:
    return runs[0] if dataset else next(filter(_validates, runs), runs[0])


def _validates(run: SavedRun) -> bool:
    datasets = (each.data for each in mix_components(run.settings.data))
    return any(data.has_validation for data in datasets)


def _read_by(run: SavedRun, owner: SavedRun, dataset: str | None) -> Split:
    """The owner's rows, or all of the dataset that they were drawn from."""
    data, given = owner.settings.data, run.flags
    if (
        owner.settings.objective.needs.row_kind == "pair"
    ):  # as pairs, even where this run was trained on one side of them
        sides = replace(run.settings.data, answer_column=data.answer_column, rejected_column=data.rejected_column)
        objective = replace(run.settings.objective, name="dpo")
        run = replace(run, settings=replace(run.settings, data=sides, objective=objective))
    if dataset:
        return rows_to_score(run, dataset)[0]
    if data.mix and not given.get("split"):
        return _of_mix(run, owner)
    is_drawn = not (given.get("split") or data.eval_dataset or data.eval_split)
    ours, theirs = (each.provenance and each.provenance.held_out for each in (run, owner))
    if is_drawn and ours and ours == theirs and run.settings.data.dataset == data.dataset:
        return rows_to_score(run, None)[0]  # which spares decoding every training image
    is_second = data.eval_dataset not in (None, data.dataset)
    where = {
        "split": data.split if is_drawn else data.eval_split,
        "dataset_config": data.eval_config if is_second else data.config,
        "image_root": (data.eval_dataset and data.eval_image_root) or (None if is_second else data.image_root),
    }
    own = replace(run.settings.data, skip_bad_rows=run.settings.data.skip_bad_rows or data.skip_bad_rows)
    guest = replace(run, settings=replace(run.settings, data=own), flags=where | dict(given))
    return rows_to_score(guest, data.eval_dataset or data.dataset)[0]


def _of_mix(run: SavedRun, owner: SavedRun) -> Split:
    """Return all rows that the owner's validation rows are among, as this run reads them."""
    own = {name: getattr(run.settings.data, name) for name in ("system", "tools", "train_on", "prompt_first")}
    data = replace(owner.settings.data, prompt=run.settings.data.prompt or owner.settings.data.prompt, **own)
    guest = replace(run, settings=replace(run.settings, data=data))
    return load_candidates(run.encoder, guest.settings_for(None))


def _by_content(split: Split) -> dict[Hashable, int]:
    """Each row's place. Runs may spell the folder differently, and may have different prompts."""
    places, copies = dict[Hashable, int](), Counter[Hashable]()
    for place, row in enumerate(split.rows()):
        key = _FILE_NAME.sub("", row.location), tuple(map(_shown, row.images)), _answer(row)
        copies[key] += 1
        places[key, copies[key]] = place
    return places


def _shown(image: MediaFile) -> Hashable:
    """A clip's digest covers the frames that a run takes of it."""
    return image.seconds if isinstance(image, VideoFile) else image.digest


def _answer(row: Row) -> Hashable:
    """Each model writes boxes in its own way."""
    parts = row.turns[-1].parts
    if not any(isinstance(part, Boxes) for part in parts):
        return row.answer
    return tuple(tuple(box.corners for box in part.boxes) if isinstance(part, Boxes) else part for part in parts)

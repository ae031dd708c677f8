"""Scans a run's datasets, and divides their rows into a training split and a validation split.

A run with one dataset is treated as a mix of one, so the same code serves runs with and without --mix.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.config import Settings
from vlm_finetune.config.defaults import chosen_defaults, with_values
from vlm_finetune.config.mix import mix_components, weights_of
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.holding_out import held_out_rows
from vlm_finetune.data.index.advice import first_row_advice, refuse_unread_task, require_images
from vlm_finetune.data.index.bad_rows import Problem, listing
from vlm_finetune.data.index.damaged_images import damaged_rows
from vlm_finetune.data.index.links import RowLinks
from vlm_finetune.data.index.reading import no_rows, open_reader
from vlm_finetune.data.index.recognition import require_chosen_columns, require_group_column
from vlm_finetune.data.index.row_index import MixedIndex, Numbers, RowIndex
from vlm_finetune.data.index.scan import scan
from vlm_finetune.data.index.seen import SplitRecord
from vlm_finetune.data.row import Row
from vlm_finetune.data.sampler import StepSampler, WeightedSampler
from vlm_finetune.data.sources.base import split_name
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import cache_root
from vlm_finetune.utils.terminal import counted

Limits = tuple[int | None, int | None]
"""The most steps and the most epochs of a run."""

SAMPLED_QUESTIONS, MOST_QUESTIONS_OF_A_NARROW_TASK = 256, 64

_IfNoImages = Literal["refuse", "warn", "accept"]
"""What to do when the model is a vision model, and no row of a dataset has an image.

"warn" still raises an error if a column looks like images that were not read.
"""


@dataclass(frozen=True)
class Split:
    """Contains some rows of an index, such as the training rows or the validation rows of a run."""

    index: RowIndex
    numbers: Numbers
    """The rows of the index that belong to this split."""
    left_out: int = 0
    """The number of bad rows that the scan left out. If two splits share an index, only the first counts them."""
    damaged: tuple[Problem, ...] = ()
    """The rows that the run would use, but that have an image that does not decode."""
    parts: dict[str, "Split"] = field(default_factory=dict)
    """The same rows by the name of their dataset, each in that dataset's own index. A part has no parts itself."""
    drawn: Numbers | None = None
    """For the training split, the numbers of the rows that --val-fraction took out of it."""
    _samplers: dict[object, StepSampler] = field(default_factory=dict, init=False)

    @classmethod
    def joined(cls, parts: dict[str, "Split"], is_mix: bool) -> "Split":
        """Return one split with the rows of all parts. In a mix, each row also knows the name of its dataset."""
        indexes = {name: part.index for name, part in parts.items()}
        return cls._of_parts(MixedIndex(indexes) if is_mix else next(iter(indexes.values())), parts)

    @classmethod
    def _of_parts(cls, index: RowIndex, parts: dict[str, "Split"]) -> "Split":
        """Return the split of `index` that has the rows of these parts, which are in the order of its datasets."""
        numbers = [part.numbers + start for part, start in zip(parts.values(), index.starts[:-1], strict=True)]
        damaged = tuple(problem for part in parts.values() for problem in part.damaged)
        return cls(index, np.concatenate(numbers), sum(part.left_out for part in parts.values()), damaged, parts)

    def __len__(self) -> int:
        return len(self.numbers)

    def subset(self, numbers: Numbers) -> "Split":
        """Return a split with only these rows of the index. Within each dataset, they keep the given order."""
        parts = {
            name: Split(part.index, self.index.rows_in_dataset(numbers, position))
            for position, (name, part) in enumerate(self.parts.items())
        }
        return self._of_parts(self.index, parts)

    def with_damaged_rows(self, used: Numbers) -> "Split":
        """Decode the images of the `used` rows, and return the split with `damaged` filled in."""
        parts = {
            name: replace(part, damaged=tuple(damaged_rows(part.index, self.index.rows_in_dataset(used, position))))
            for position, (name, part) in enumerate(self.parts.items())
        }
        return replace(self._of_parts(self.index, parts), drawn=self.drawn)

    @property
    def dataset_sizes(self) -> list[int]:
        """Return the number of rows in each of `parts`."""
        return [len(part) for part in self.parts.values()]

    def by_dataset(self) -> list[Numbers]:
        """Return `numbers`, cut into one array for each dataset."""
        return np.split(self.numbers, np.cumsum(self.dataset_sizes, dtype=int)[:-1])

    def rows(self) -> list[Row]:
        """Read all rows of the split from the index."""
        return [self.index.row(number) for number in self.numbers]

    @cached_property
    def is_broad(self) -> bool:
        """Return whether the rows ask many different questions, judged by a sample that is spread evenly over them."""
        positions = np.linspace(0, len(self) - 1, min(len(self), SAMPLED_QUESTIONS), dtype=int)
        rows = map(self.index.row, self.numbers[positions])
        questions = {next((turn.text for turn in row.turns if turn.role == "user"), "") for row in rows}
        return len(questions) > MOST_QUESTIONS_OF_A_NARROW_TASK

    def locations(self, marks: NDArray[np.bool_]) -> set[str]:
        """Return the file and line of each marked row. `marks` has one value for each row of the split."""
        return {self.index.row(number).location for number in self.numbers[marks]}

    def links(self, settings: Settings) -> RowLinks:
        """Return what links these rows to others. In a mix, the first --group-column names the groups of all."""
        columns = (dataset.data.group_column for dataset in mix_components(settings.data))
        return RowLinks(self.index, self.numbers, next(filter(None, columns), None))

    def distinct_images(self) -> Numbers:
        """Return the index's number of each image that these rows show, once."""
        return np.unique(self.index.images_of(self.numbers)[0])

    def image_sizes(self) -> dict[tuple[int, ...], int]:
        """Return how many of these rows' images have each width, height and `MediaKind`."""
        sizes, counts = np.unique(self.index.image_sizes[self.distinct_images()], axis=0, return_counts=True)
        return dict(zip(map(tuple, sizes.tolist()), counts.tolist(), strict=True))

    def image_digests(self) -> set[str]:
        """Return the digests of the images that these rows show."""
        return set(self.index.image_digests[self.distinct_images()].astype(str).tolist())

    def sampler(self, settings: Settings) -> StepSampler:
        """Return the sampler that orders these rows into steps."""
        data = settings.data
        assert data.gbs, "the caller has applied `chosen_defaults`"
        key = settings.seed, data.gbs, data.group_size, data.fit_groups is not False
        if key not in self._samplers:
            arguments = self.numbers, self.index.leading_images(self.numbers), *key
            weights = weights_of(data)
            sampler = WeightedSampler(self.dataset_sizes, weights, *arguments) if weights else StepSampler(*arguments)
            self._samplers[key] = sampler
        return self._samplers[key]

    def problems(self) -> Iterator[Problem]:
        """Yield the split's bad rows: those with a damaged image, and those that the scan left out."""
        if self.parts:
            return chain.from_iterable(part.problems() for part in self.parts.values())
        return chain(self.damaged, self.index.problems() if self.left_out else ())

    @property
    def problem_count(self) -> int:
        """Return the number of bad rows that `problems` yields."""
        return self.left_out + len(self.damaged)


def load_splits(
    encoder: RowEncoder, settings: Settings, limits: Limits | None = None, is_finished: bool = False
) -> tuple[Split, Split | None]:
    """Return a run's training split and its validation split, if it has one. Raise if there are bad rows.

    `limits` are those of a Trainer, in place of the settings'. The checks that only a new run needs are skipped for a
    run that `is_finished`.
    """
    splits = scan_splits(encoder, settings, limits, is_new=not is_finished and not _is_resumed(settings))
    refuse_bad_rows([split for split in splits if split is not None], settings)
    return splits


def scan_splits(
    encoder: RowEncoder, settings: Settings, limits: Limits | None = None, is_new: bool = True
) -> tuple[Split, Split | None]:
    """Return the same splits as `load_splits`, but raise for bad rows only if no good rows are left."""
    trains, validations = _scan_datasets(encoder, settings, is_new)
    train, validation = _hold_out(trains, validations, settings)
    settings = with_values(settings, chosen_defaults(settings, len(train), encoder.spec.width, train.is_broad))
    sampler = train.sampler(settings)
    steps = sampler.total_steps(*(limits or (settings.trainer.max_steps, settings.trainer.max_epochs)))
    train = _decoded(train, sampler.rows_used(steps), settings)
    return train, None if validation is None else _decoded(validation, validation.numbers, settings)


def load_split(name: str, split: str | None, encoder: RowEncoder, settings: Settings) -> Split:
    """Return all rows of one dataset, for evaluation. Raise if there are bad rows."""
    was_accepted = name in (settings.data.dataset, settings.data.eval_dataset)
    whole = _scan_split(name, split, encoder, settings, "accept" if was_accepted else "warn", is_strict=False)
    return checked(Split.joined({"": whole}, is_mix=False), settings)


def load_candidates(encoder: RowEncoder, settings: Settings) -> Split:
    """Return all rows that a finished run's validation rows are among, without drawing any and without decoding.

    For each dataset, these are the validation rows that were named for it, or else all of its rows.
    """
    parts = {}
    for dataset in mix_components(settings.data):
        train, validation = _scan_dataset(encoder, replace(settings, data=dataset.data), "accept")
        parts[dataset.name] = validation or train
    candidates = Split.joined(parts, bool(settings.data.mix))
    refuse_bad_rows([candidates], settings)
    return candidates


def load_training_datasets(encoder: RowEncoder, settings: Settings) -> Split:
    """Return all rows of a finished run's training datasets, with those that it held out, and without decoding."""
    parts = {}
    for dataset in mix_components(settings.data):
        data = replace(dataset.data, eval_dataset=None, eval_split=None)
        parts[dataset.name] = _scan_dataset(encoder, replace(settings, data=data), "accept")[0]
    return Split.joined(parts, bool(settings.data.mix))


def checked(split: Split, settings: Settings) -> Split:
    """Return the split after decoding its images. Raise if it has bad rows that are not to be skipped."""
    split = _decoded(split, split.numbers, settings)
    refuse_bad_rows([split], settings)
    return split


def refuse_bad_rows(splits: list[Split], settings: Settings) -> None:
    """Raise a `UserError` that lists the bad rows of these splits, unless there are none or --skip-bad-rows is set."""
    parts = [(name, part) for split in splits for name, part in split.parts.items() if part.problem_count]
    if settings.data.skip_bad_rows or not parts:
        return
    lines = [_list_bad_rows(part) for _, part in parts]
    lines.append("Fix them, or pass --skip-bad-rows to leave them out.")
    added_by_mix = [dataset.name for dataset in mix_components(settings.data)[1:]]
    lines += [_mix_flags_advice(name) for name, _ in parts if name in added_by_mix][:1]
    raise UserError("\n".join(lines))


def _scan_datasets(
    encoder: RowEncoder, settings: Settings, is_new: bool
) -> tuple[dict[str, Split], dict[str, Split | None]]:
    """Scan each dataset of the run, and return its rows and the validation rows that were named for it, by name."""
    datasets = {dataset.name: replace(settings, data=dataset.data) for dataset in mix_components(settings.data)}
    # A dataset may be text alone, as long as another dataset of the run has images.
    if_no_images: _IfNoImages = "warn" if len(datasets) > 1 else "refuse"
    trains, validations = {}, {}
    for position, (name, dataset_settings) in enumerate(datasets.items()):
        try:
            scanned = _scan_dataset(encoder, dataset_settings, if_no_images if is_new else "accept")
        except UserError as error:
            if position == 0:
                raise
            raise UserError(f"{error}\n{_mix_flags_advice(name)}") from error
        trains[name], validations[name] = scanned
    if is_new:
        if if_no_images == "warn" and not any(part.index.summary["images"] for part in trains.values()):
            _scan_dataset(encoder, next(iter(datasets.values())), "refuse")
        require_group_column([part.index for part in trains.values()], settings.data)
    return trains, validations


def _hold_out(
    trains: dict[str, Split], validations: dict[str, Split | None], settings: Settings
) -> tuple[Split, Split | None]:
    """Move the rows that --val-fraction draws to the validation side, and join the datasets of each side."""
    is_mix = bool(settings.data.mix)
    fractions = [dataset.data.val_fraction for dataset in mix_components(settings.data)]
    trains, validations, drawn = dict(trains), dict(validations), None
    if any(fractions):
        whole = Split.joined(trains, is_mix)
        held = _held_out_marks(whole, fractions, settings)
        drawn = np.flatnonzero(held)
        for (name, part), numbers in zip(list(trains.items()), whole.by_dataset(), strict=True):
            marks = held[numbers]
            if marks.all():
                raise UserError(f"--val-fraction holds out every row of {name}. Lower it, or pass --eval-dataset.")
            trains[name] = replace(part, numbers=part.numbers[~marks])
            validations[name] = validations[name] or Split(part.index, part.numbers[marks])
    scored = {name: part for name, part in validations.items() if part}
    return replace(Split.joined(trains, is_mix), drawn=drawn), Split.joined(scored, is_mix) if scored else None


def _held_out_marks(whole: Split, fractions: list[float], settings: Settings) -> NDArray[np.bool_]:
    """Mark the rows to hold out. A resumed run keeps its rows, even if a newer library would find other near copies."""
    if _is_resumed(settings):
        record = SplitRecord.read(Path(settings.output_dir or "").expanduser(), [])
        if record.drawn_rows and record.drawn_from == whole.index.summary["digest"]:
            return np.isin(whole.numbers, record.drawn_rows)
    try:
        return held_out_rows(whole.links(settings), whole.dataset_sizes, fractions, settings)
    except UserError:
        refuse_bad_rows([whole], settings)  # The rows that are missing may be the bad ones.
        raise


def _is_resumed(settings: Settings) -> bool:
    """Return whether this run continues from a checkpoint. --resume alone may also start a new run."""
    return settings.checkpoint.resume and any(Path(settings.output_dir or "").expanduser().glob("checkpoints/step-*"))


def _mix_flags_advice(name: str) -> str:
    """Return advice on how to pass a flag for a dataset that --mix adds."""
    return f"For {name}, which --mix adds, give a flag as a setting: --image-root is --set data.mix.{name}.image_root."


def _scan_dataset(encoder: RowEncoder, settings: Settings, if_no_images: _IfNoImages) -> tuple[Split, Split | None]:
    """Scan one dataset, and the validation rows that --eval-dataset or --eval-split names for it."""
    data = settings.data
    assert data.dataset, "validated settings name a dataset"
    train = _scan_split(data.dataset, data.split, encoder, settings, if_no_images)
    if not (data.eval_dataset or data.eval_split):
        return train, None
    if if_no_images == "refuse":
        if_no_images = "warn"
    return train, _scan_split(data.eval_dataset or data.dataset, data.eval_split, encoder, settings, if_no_images)


def _scan_split(
    name: str,
    split: str | None,
    encoder: RowEncoder,
    settings: Settings,
    if_no_images: _IfNoImages,
    is_strict: bool = True,
) -> Split:
    """Scan one split of one dataset, and return all its good rows. Raise if it has none."""
    cache, data = cache_root(settings.fast.cache_dir), settings.data
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the cache folder {cache}: {error.strerror}. Choose another --cache-dir."
        ) from error
    reader = open_reader(name, split, settings)
    reader.purpose = replace(reader.purpose, is_strict=is_strict)
    if split is None and name == data.dataset and reader.source.split == "train":
        raise UserError(f"The dataset {name} has no validation or test split. Pass --eval-split or --val-fraction.")
    names_a_second_split = split and split == data.eval_split and not data.eval_dataset
    if names_a_second_split and not reader.source.split and split_name(split or "") != split_name(data.split):
        raise UserError(
            f"{name} has no splits, so --eval-split {split} would be the training rows. "
            "Pass --eval-dataset or --val-fraction."
        )
    if reader.source.doubt:
        raise UserError(reader.source.doubt)
    index = scan(reader, encoder, cache, settings.fast.cache_gb)
    if name == data.dataset:
        require_chosen_columns(reader, index.summary["columns"])
    whole = Split(index, np.arange(len(index)), index.summary["bad_rows"])
    if not len(whole) and not whole.left_out:
        raise no_rows(reader.source)
    if not len(whole):
        advice = f"That is all of its rows, read as {reader.source.kind}. {first_row_advice(reader)}"
        raise UserError(f"{_list_bad_rows(whole)}\n{advice.rstrip()}")
    if index.summary["unused_predictions"] and is_strict and not data.answer_column and data.reading_version > 1:
        raise UserError(
            f"In {counted(index.summary['unused_predictions'], 'row')} of {name}, the prediction differs from the "
            "answer. To train on the predictions, pass --answer-column prediction. For the answers, pass "
            "--ignore-keys prediction."
        )
    if index.summary["unread_task"]:
        columns, meaning = index.summary["unread_task"]
        raise refuse_unread_task(reader, columns, meaning, index.row(0))
    if encoder.spec.reads_images and not index.summary["images"] and if_no_images != "accept":
        if whole.left_out and data.image_column != "":  # The bad rows may be the ones with images.
            refuse_bad_rows([Split.joined({"": whole}, is_mix=False)], settings)
        require_images(reader, is_trained_on=if_no_images == "refuse")
    return whole


def _decoded(split: Split, used: Numbers, settings: Settings) -> Split:
    """Return the split with its damaged rows. With --skip-bad-rows, the scan has already left such rows out."""
    return split if settings.data.skip_bad_rows else split.with_damaged_rows(used)


def _list_bad_rows(part: Split) -> str:
    return listing(part.index.summary["source"], part.problems(), part.problem_count)

"""A run's training and validation rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.config import Settings
from vlm_finetune.config.mix import mix_components, weights_of
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.holding_out import held_out_rows
from vlm_finetune.data.index.advice import first_row_advice, require_images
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

Limits = tuple[int | None, int | None]
"""The most steps and the most epochs of a run."""
_Need = Literal["train", "score", "nothing"]


@dataclass(frozen=True)
class Split:
    index: RowIndex
    numbers: Numbers
    """The rows of the index that belong to this split."""
    left_out: int = 0
    """Bad rows of its source that are not in the index. Of two splits of one index, the first counts them."""
    damaged: tuple[Problem, ...] = ()
    """Rows that the run would use, with an image that does not decode."""
    parts: dict[str, "Split"] = field(default_factory=dict)
    """In a mixed run: the same rows by their dataset's name, each in its own index."""
    drawn: Numbers | None = None
    """In the training split: the numbers of the rows that --val-fraction took out of it."""
    _samplers: dict[object, StepSampler] = field(default_factory=dict, init=False)

    @classmethod
    def joined(cls, parts: dict[str, "Split"]) -> "Split":
        index = MixedIndex({name: part.index for name, part in parts.items()})
        numbers = np.concatenate(
            [part.numbers + start for part, start in zip(parts.values(), index.starts, strict=False)]
        )
        damaged = tuple(problem for part in parts.values() for problem in part.damaged)
        return cls(index, numbers, sum(part.left_out for part in parts.values()), damaged, parts)

    def __len__(self) -> int:
        return len(self.numbers)

    def by_dataset(self) -> list[Numbers]:
        """`numbers`, in a piece for each of `parts`, or else in one."""
        return np.split(self.numbers, np.cumsum(list(map(len, self.parts.values())), dtype=int)[:-1])

    def rows(self) -> list[Row]:
        return [self.index.row(number) for number in self.numbers]

    def locations(self, marks: NDArray[np.bool_]) -> set[str]:
        """Return where the marked rows stand in their files."""
        return {self.index.row(number).location for number in self.numbers[marks]}

    def links(self, settings: Settings) -> RowLinks:
        """Return what ties these rows to others. The first --group-column of a mix names the groups of all."""
        columns = (each.data.group_column for each in mix_components(settings.data))
        return RowLinks(self.index, self.numbers, next(filter(None, columns), None))

    def distinct_images(self) -> Numbers:
        return np.unique(self.index.images_of(self.numbers)[0])

    def image_digests(self) -> set[str]:
        return set(self.index.image_digests[self.distinct_images()].astype(str).tolist())

    def sampler(self, settings: Settings, fits: bool | None = None) -> StepSampler:
        data = settings.data
        key = settings.seed, data.gbs, data.group_size, data.fit_groups is not False if fits is None else fits
        if key not in self._samplers:
            arguments = self.numbers, self.index.leading_images(self.numbers), *key
            sizes, weights = list(map(len, self.parts.values())), self.parts and weights_of(data)
            self._samplers[key] = WeightedSampler(sizes, weights, *arguments) if weights else StepSampler(*arguments)
        return self._samplers[key]

    def problems(self) -> Iterator[Problem]:
        if self.parts:
            return chain.from_iterable(part.problems() for part in self.parts.values())
        return chain(self.damaged, self.index.problems() if self.left_out else ())

    @property
    def problem_count(self) -> int:
        return self.left_out + len(self.damaged)


def load_split(name: str, split: str | None, encoder: RowEncoder, settings: Settings) -> Split:
    is_the_runs = name in (settings.data.dataset, settings.data.eval_dataset)
    whole = _scan_split(name, split, encoder, settings, "nothing" if is_the_runs else "score", is_strict=False)
    return checked(whole, settings)


def load_candidates(encoder: RowEncoder, settings: Settings) -> Split:
    """Return all rows that a finished run's validation rows are among, without drawing any and without decoding.

    Of each dataset, these are the validation rows that were named for it, or else all of its rows.
    """
    parts = {}
    for each in mix_components(settings.data):
        train, validation = _scan_files(encoder, replace(settings, data=each.data), "nothing")
        parts[each.name] = validation or train
    refuse_bad_rows(list(parts.values()), settings)
    return Split.joined(parts) if settings.data.mix else next(iter(parts.values()))


def checked(split: Split, settings: Settings) -> Split:
    """Return the split after decoding its images. Raise if it has bad rows that are not to be skipped."""
    split = _decoded(split, split.numbers, settings)
    refuse_bad_rows([split], settings)
    return split


def load_splits(encoder: RowEncoder, settings: Settings, limits: Limits | None = None) -> tuple[Split, Split | None]:
    """Without `limits` nothing is to be trained: these are the rows of a run that has been."""
    splits = scan_splits(encoder, settings, limits, is_new=limits is not None and not _is_resumed(settings))
    refuse_bad_rows([split for split in splits if split is not None], settings)
    return splits


def scan_splits(
    encoder: RowEncoder, settings: Settings, limits: Limits | None = None, is_new: bool = True
) -> tuple[Split, Split | None]:
    """Bad rows are an error here only where they leave nothing to train or to validate on."""
    train, validation = (_scan_mix if settings.data.mix else _scan_one)(encoder, settings, is_new)
    sampler = train.sampler(settings)
    steps = sampler.total_steps(*(limits or (settings.trainer.max_steps, settings.trainer.epoch_limit)))
    train = replace(_decoded(train, sampler.rows_used(steps), settings), drawn=train.drawn)
    return train, None if validation is None else _decoded(validation, validation.numbers, settings)


def refuse_bad_rows(splits: list[Split], settings: Settings) -> None:
    parts = [each for split in splits for each in (split.parts or {"": split}).items() if each[1].problem_count]
    if not settings.data.skip_bad_rows and parts:
        further = [name for name, _ in parts if name and name != mix_components(settings.data)[0].name]
        mends = ["Mend them, or pass --skip-bad-rows to leave them out.", *map(_own_flags, further[:1])]
        raise UserError("\n".join([*(_listing(part) for _, part in parts), *mends]))


def _scan_one(encoder: RowEncoder, settings: Settings, is_new: bool) -> tuple[Split, Split | None]:
    train, validation = _scan_files(encoder, settings, "train" if is_new else "nothing")
    if is_new:
        require_group_column([train.index], settings.data)
    if fraction := settings.data.val_fraction:
        return _parted(train, _held_out(train, [fraction], settings))
    return train, validation


def _scan_mix(encoder: RowEncoder, settings: Settings, is_new: bool) -> tuple[Split, Split | None]:
    datasets = {each.name: replace(settings, data=each.data) for each in mix_components(settings.data)}
    trains, validations = {}, {}
    for place, (name, own) in enumerate(datasets.items()):
        try:  # some of them may be text alone
            trains[name], validations[name] = _scan_files(encoder, own, "score" if is_new else "nothing")
        except UserError as error:
            raise UserError(f"{error}\n{_own_flags(name)}" if place else str(error)) from error
    if is_new and not any(part.index.summary["images"] for part in trains.values()):
        _scan_files(encoder, next(iter(datasets.values())), "train")
    if is_new:
        require_group_column([part.index for part in trains.values()], settings.data)
    drawn_numbers = None
    if any(fractions := [own.data.val_fraction for own in datasets.values()]):
        held = _held_out(Split.joined(trains), fractions, settings)
        drawn_numbers = np.flatnonzero(held)
        for name, marks in zip(datasets, np.split(held, np.cumsum(list(map(len, trains.values())))), strict=False):
            if marks.all():
                raise UserError(f"--val-fraction holds out every row of {name}. Lower it, or pass --eval-dataset.")
            trains[name], drawn = _parted(trains[name], marks)
            validations[name] = validations[name] or drawn
    scored = {name: part for name, part in validations.items() if part}
    return replace(Split.joined(trains), drawn=drawn_numbers), Split.joined(scored) if scored else None


def _own_flags(name: str) -> str:
    return f"For {name}, which --mix adds, give a flag as a setting: --image-root is --set data.mix.{name}.image_root."


def _scan_files(encoder: RowEncoder, settings: Settings, needs_images_to: _Need) -> tuple[Split, Split | None]:
    """One dataset, and the validation rows that are named for it."""
    data = settings.data
    assert data.dataset, "validated settings name a dataset"
    train = _scan_split(data.dataset, data.split, encoder, settings, needs_images_to)
    if not (data.eval_dataset or data.eval_split):
        return train, None
    needs_images_to = "score" if needs_images_to == "train" else needs_images_to
    return train, _scan_split(data.eval_dataset or data.dataset, data.eval_split, encoder, settings, needs_images_to)


def _held_out(whole: Split, fractions: list[float], settings: Settings) -> NDArray[np.bool_]:
    """Mark the rows to hold out. A resumed run keeps its own, even where a new library would find other copies."""
    if _is_resumed(settings):
        record = SplitRecord.read(Path(settings.output_dir or "").expanduser(), [])
        if record.drawn_rows and record.drawn_from == whole.index.summary["digest"]:
            return np.isin(whole.numbers, record.drawn_rows)
    try:
        return held_out_rows(whole.links(settings), list(map(len, whole.by_dataset())), fractions, settings)
    except UserError:
        refuse_bad_rows([whole], settings)  # the rows that are missing may be the bad ones
        raise


def _parted(whole: Split, held: NDArray[np.bool_]) -> tuple[Split, Split]:
    return replace(whole, numbers=whole.numbers[~held], drawn=whole.numbers[held]), Split(
        whole.index, whole.numbers[held]
    )


def _is_resumed(settings: Settings) -> bool:
    return settings.checkpoint.resume and any(Path(settings.output_dir or "").expanduser().glob("checkpoints/step-*"))


def _scan_split(
    name: str,
    split: str | None,
    encoder: RowEncoder,
    settings: Settings,
    needs_images_to: _Need,
    is_strict: bool = True,
) -> Split:
    """Rows that a run has already accepted need no images."""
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
    index = scan(reader, encoder, cache, settings.fast.cache_gb)
    if name == data.dataset:
        require_chosen_columns(reader, index.summary["columns"])
    whole = Split(index, np.arange(len(index)), index.summary["bad_rows"])
    if not len(whole) and not whole.left_out:
        raise no_rows(reader.source)
    if not len(whole):
        advice = f"That is all of its rows, read as {reader.source.kind}. {first_row_advice(reader)}"
        raise UserError(f"{_listing(whole)}\n{advice.rstrip()}")
    if encoder.spec.reads_images and not index.summary["images"] and needs_images_to != "nothing":
        if whole.left_out and data.image_column != "":  # they may be the rows with images
            refuse_bad_rows([whole], settings)
        require_images(reader, is_trained_on=needs_images_to == "train")
    return whole


def _decoded(split: Split, used: Numbers, settings: Settings) -> Split:
    if settings.data.skip_bad_rows:
        return split  # the scan has decoded every image
    index = split.index
    if not isinstance(index, MixedIndex):
        return replace(split, damaged=tuple(damaged_rows(index, used)))
    parts = {}
    for place, (name, own_index) in enumerate(index.parts.items()):
        own_rows, own_used = (index.rows_in_part(numbers, place) for numbers in (split.numbers, used))
        parts[name] = _decoded(split.parts.get(name) or Split(own_index, own_rows), own_used, settings)
    return Split.joined(parts)


def _listing(split: Split) -> str:
    return listing(split.index.summary["source"], split.problems(), split.problem_count)

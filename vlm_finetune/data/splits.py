"""A run's training and validation rows."""

from dataclasses import dataclass

import numpy as np

from vlm_finetune.config import Settings
from vlm_finetune.data.conversation import Row
from vlm_finetune.data.encoding import RowEncoder
from vlm_finetune.data.index import RowIndex
from vlm_finetune.data.sampling import Numbers, hold_out
from vlm_finetune.data.scan import scan
from vlm_finetune.data.sources import open_source
from vlm_finetune.errors import UserError
from vlm_finetune.files import cache_root


@dataclass(frozen=True)
class Split:
    index: RowIndex
    numbers: Numbers
    """The rows of the index that belong to this split."""

    def __len__(self) -> int:
        return len(self.numbers)

    def rows(self) -> list[Row]:
        return [self.index.row(number) for number in self.numbers]

    def distinct_images(self) -> Numbers:
        return np.unique(self.index.images_of(self.numbers)[0])


def load_split(name: str, split: str, encoder: RowEncoder, settings: Settings) -> Split:
    cache = cache_root(settings.fast.cache_dir)
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the cache folder {cache}: {error.strerror}. Choose another --cache-dir."
        ) from error
    index = scan(open_source(name, split, settings.data, cache), encoder, settings.data, cache)
    return Split(index, np.arange(len(index)))


def load_splits(encoder: RowEncoder, settings: Settings) -> tuple[Split, Split | None]:
    data = settings.data
    assert data.dataset, "validated settings name a dataset"
    train = load_split(data.dataset, data.split, encoder, settings)
    if data.eval_dataset or data.eval_split:
        return train, load_split(data.eval_dataset or data.dataset, data.eval_split or "train", encoder, settings)
    if not data.val_fraction:
        return train, None
    held = hold_out(len(train), *train.index.images_of(train.numbers), data.val_fraction, settings.seed)
    if not held.any():
        raise UserError("--val-fraction splits by image, and all rows share one. Add rows, or pass --eval-dataset.")
    return Split(train.index, train.numbers[~held]), Split(train.index, train.numbers[held])

"""What ties rows of an index together: a shared image, document, prompt or group, or a near copy of a picture."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.column_names import plain_name
from vlm_finetune.data.index.damaged_images import decode_images
from vlm_finetune.data.index.near_copies import Pictures, cached_copies, copy_groups
from vlm_finetune.data.index.row_index import MixedIndex, Numbers, RowIndex
from vlm_finetune.data.linked_rows import Link, linked_groups
from vlm_finetune.data.media.likeness import HASH_BYTES
from vlm_finetune.data.row import MediaFile


@dataclass(frozen=True)
class RowLinks:
    """The links of some rows. An owner is the place of a row in `rows`."""

    index: RowIndex
    rows: Numbers
    group_column: str | None = None

    @cached_property
    def link_names(self) -> tuple[NDArray[np.bytes_], Numbers, Numbers]:
        """The name of each image, document, prompt and group of these rows, with its owner and its kind of `Link`.

        A name means the same in every dataset and run. That of a group begins with its column, so that patient 7 of
        one run is not taken for site 7 of another.
        """
        images, image_owners = self.index.images_of(self.rows)
        places = np.full(len(self.index), -1)
        places[self.rows] = np.arange(len(self.rows))
        others = self.index.links[places[self.index.links["row"]] >= 0]
        column = f"{plain_name(self.group_column or '')}:".encode()
        other_names = np.where(others["kind"] == Link.GROUP, np.char.add(column, others["name"]), others["name"])
        names = np.concatenate([self.index.image_digests[images], other_names])
        owners = np.concatenate([image_owners, places[others["row"]]])
        return names, owners, np.concatenate([np.full(len(images), Link.IMAGE), others["kind"]])

    @cached_property
    def pictures(self) -> Pictures:
        """The distinct images of these rows with their hashes. This decodes the images that have not been decoded."""
        images = self.shown[0]
        hashes = _hashes(self.index, self.rows)[images]
        return Pictures(self.index.image_digests[images], hashes, _ImageFiles(self.index, images))

    @cached_property
    def shown(self) -> tuple[Numbers, Numbers, Numbers]:
        """The index's number of each of `pictures`, and then for each image of a row its picture and its owner."""
        images, owners = self.index.images_of(self.rows)
        distinct, pictures = np.unique(images, return_inverse=True)
        return distinct, pictures, owners

    @property
    def cache_folder(self) -> Path:
        index = self.index
        return next(iter(index.parts.values())).folder if isinstance(index, MixedIndex) else index.folder

    def groups(self, kinds: tuple[Link, ...] = tuple(Link)) -> Numbers:
        """Give each row a label that it shares with all rows that these kinds of link join it to, even indirectly."""
        names, owners, own_kinds = self.link_names
        is_wanted = np.isin(own_kinds, kinds)
        links, owners = np.unique(names[is_wanted], return_inverse=True)[1], owners[is_wanted]
        if Link.NEAR_COPY in kinds and len(self.pictures) > 1:
            copies = cached_copies(self.cache_folder, self.pictures)
            _, pictures, picture_owners = self.shown
            originals = copy_groups(len(self.pictures), copies)
            links = np.concatenate([links, len(names) + originals[pictures]])
            owners = np.concatenate([owners, picture_owners])
        return linked_groups(len(self.rows), links, owners)


@dataclass(frozen=True)
class _ImageFiles:
    """Unlike a closure, this can be sent to another process."""

    index: RowIndex
    numbers: Numbers

    def __call__(self, place: int) -> MediaFile:
        return self.index.image_file(self.numbers[place])


def _hashes(index: RowIndex, rows: Numbers) -> NDArray[np.uint8]:
    """Return the hashes by image number. Those of other rows' images may be missing."""
    if not isinstance(index, MixedIndex):
        return np.asarray(decode_images(index, rows)["hash"])
    hashes = np.zeros((len(index.image_digests), HASH_BYTES), dtype=np.uint8)
    for place, (part, numbers) in enumerate(zip(index.parts.values(), index.renumbered_images, strict=True)):
        hashes[numbers] |= _hashes(part, index.rows_in_part(rows, place))
    return hashes

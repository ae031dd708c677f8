"""Finds what links the rows of an index: a shared image, document, prompt or group, or a near copy of an image."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.column_names import plain_name
from vlm_finetune.data.index.damaged_images import decode_images
from vlm_finetune.data.index.near_copies import Pictures, cached_copies, copy_groups
from vlm_finetune.data.index.row_index import Numbers, RowIndex
from vlm_finetune.data.linked_rows import Link, linked_groups
from vlm_finetune.data.media.likeness import HASH_BYTES
from vlm_finetune.data.row import MediaFile


@dataclass(frozen=True)
class RowLinks:
    """Contains the links of some rows of an index.

    The "owner" of a link or an image is the position of its row in `rows`.
    """

    index: RowIndex
    rows: Numbers
    group_column: str | None = None

    @cached_property
    def link_names(self) -> tuple[NDArray[np.bytes_], Numbers, Numbers]:
        """Return three arrays: the name, the owner and the `Link` of each image, document, prompt and group.

        A name means the same in every dataset and run. The name of a group begins with its column, so that patient 7 of
        one run is not taken for site 7 of another.
        """
        images, image_owners = self.index.images_of(self.rows)
        positions = np.full(len(self.index), -1)
        positions[self.rows] = np.arange(len(self.rows))
        others = self.index.links[positions[self.index.links["row"]] >= 0]
        column = f"{plain_name(self.group_column or '')}:".encode()
        other_names = np.where(others["kind"] == Link.GROUP, np.char.add(column, others["name"]), others["name"])
        names = np.concatenate([self.index.image_digests[images], other_names])
        owners = np.concatenate([image_owners, positions[others["row"]]])
        return names, owners, np.concatenate([np.full(len(images), Link.IMAGE), others["kind"]])

    @cached_property
    def pictures(self) -> Pictures:
        """Return the distinct images of these rows with their hashes.

        This decodes the images that have not been decoded.
        """
        images = self.shown[0]
        hashes = _hashes(self.index, self.rows)[images]
        return Pictures(self.index.image_digests[images], hashes, _ImageFiles(self.index, images))

    @cached_property
    def shown(self) -> tuple[Numbers, Numbers, Numbers]:
        """Return three arrays that say which row shows which of `pictures`.

        The first has the index's number of each picture. The other two have an item for each image of each row: its
        position in `pictures`, and its owner.
        """
        images, owners = self.index.images_of(self.rows)
        distinct, pictures = np.unique(images, return_inverse=True)
        return distinct, pictures, owners

    @property
    def cache_folder(self) -> Path:
        """Return the folder in which the results of a search for near copies are cached."""
        return self.index.datasets[0].folder

    def groups(self, kinds: tuple[Link, ...] = tuple(Link)) -> Numbers:
        """Give each row a label that it shares with all rows that these kinds of link join it to, even indirectly."""
        names, owners, link_kinds = self.link_names
        is_wanted = np.isin(link_kinds, kinds)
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
    """Returns the file of a picture by its position. Unlike a closure, this class can be sent to another process."""

    index: RowIndex
    numbers: Numbers

    def __call__(self, position: int) -> MediaFile:
        return self.index.image_file(self.numbers[position])


def _hashes(index: RowIndex, rows: Numbers) -> NDArray[np.uint8]:
    """Return the perceptual hashes by image number. Those of other rows' images may be zeros."""
    hashes = np.zeros((len(index.image_digests), HASH_BYTES), dtype=np.uint8)
    for position, (dataset, numbers) in enumerate(zip(index.datasets, index.renumbered_images, strict=True)):
        hashes[numbers] |= decode_images(dataset, index.rows_in_dataset(rows, position))["hash"]
    return hashes

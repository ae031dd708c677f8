"""Says when two rows are linked, which means that they are about the same image, document, prompt or group.

Linked rows stay on one side of --val-fraction, and confidence intervals resample them together. A row counts as seen in
training if it is linked to a trained row.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.row import Row
from vlm_finetune.utils.files import fingerprint


class Link(IntEnum):
    """Lists the ways in which two rows can be about the same thing."""

    IMAGE = 0
    NEAR_COPY = 1
    DOCUMENT = 2
    PROMPT = 3
    GROUP = 4


def image_or_prompt_digests(row: Row) -> list[str]:
    """Return the digests of the row's images. For a row without images, return the digest of its prompt."""
    return [image.digest for image in row.images] or [fingerprint([turn.text for turn in row.prompt])]


def group_key(row: Row) -> str:
    """Return a key that is the same for rows that are not independent, so that intervals resample them together.

    The key is the row's --group-column value if it has one, or else all its images together, or else its prompt.
    The pages of one PDF or TIFF count as that file.
    """
    if row.group is not None:
        return f"group {row.group}"
    files = {image.document or image.digest for image in row.images}
    return " ".join(sorted(files or image_or_prompt_digests(row)))


def links_of(row: Row) -> tuple[tuple[Link, str], ...]:
    """Return the digests of what ties a row to others besides its images: its documents, its prompt and its group."""
    links = [(Link.DOCUMENT, image.document) for image in row.all_images if image.document]
    if not row.images:
        links.append((Link.PROMPT, image_or_prompt_digests(row)[0]))
    if row.group is not None:
        links.append((Link.GROUP, fingerprint(row.group)))
    return tuple(dict.fromkeys(links))


def linked_groups(count: int, links: NDArray[np.int64], owners: NDArray[np.int64]) -> NDArray[np.int64]:
    """Label `count` items so that those that share a link, even through other items, have the same label.

    Item `owners[i]` has the link `links[i]`. A label is the number of an item in the group. Which item that is decides
    what --val-fraction draws, so it must stay the same for saved runs.
    """
    parent = list(range(count))

    def root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    first_owner: dict[int, int] = {}
    for link, owner in zip(links.tolist(), owners.tolist(), strict=True):
        parent[root(owner)] = root(first_owner.setdefault(link, owner))
    return np.array([root(item) for item in range(count)], dtype=np.int64)


def group_by_image(rows: Sequence[Row]) -> list[list[int]]:
    """Return the positions of the rows in groups, in order of appearance.

    The rows of a group have the same first image, or they have no image and the same prompt.
    """
    groups: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        groups.setdefault(image_or_prompt_digests(row)[0], []).append(position)
    return list(groups.values())


def batches_by_image(rows: Sequence[Row], size: int) -> list[list[int]]:
    """Return the positions of the rows in batches of at most `size`.

    The rows about one image stay in one batch, so that the image is encoded once. They are divided only if they are
    more than a batch.
    """
    batches: list[list[int]] = []
    for group in group_by_image(rows):
        for piece in (group[start : start + size] for start in range(0, len(group), size)):
            if batches and len(batches[-1]) + len(piece) <= size:
                batches[-1] += piece
            else:
                batches.append(piece)
    return batches


def positions_by_dataset(rows: Sequence[Row]) -> dict[str, list[int]]:
    """Return the positions of each dataset's rows, by its name. The result is empty for a run without --mix."""
    positions: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        if row.dataset:
            positions.setdefault(row.dataset, []).append(position)
    return positions

"""Counts the training images that are padded, and those that get each size of tile grid.

The counts are saved inside the processor, so that a model card or an export can tell whether other servers need to
repeat these steps.
"""

from collections import Counter
from typing import Any, NamedTuple, Self

from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.entries import MediaKind
from vlm_finetune.data.splits import Split
from vlm_finetune.models.image_fitting import COUNTS_KEY


class FittedImages(NamedTuple):
    """Contains the numbers of training images by what is done to them."""

    groups: list[tuple[bool, int | None, int]]
    """For each group: whether its images are padded, their `ImageFitting.longest_edge`, and their number."""

    @classmethod
    def of(cls, split: Split, encoder: RowEncoder) -> Self:
        """Count the images of these rows. A clip counts as one image."""
        counts, tokens = Counter[tuple[bool, int | None]](), encoder.image_tokens
        assert tokens is not None
        for (width, height, kind), images in split.image_sizes().items():
            is_video = kind == MediaKind.CLIP and encoder.video_tokens is not None
            size = tokens.accepted_size(width, height) if is_video else tokens.fitted_size(width, height)
            counts[size != (width, height), None if is_video else tokens.fitting.longest_edge(size)] += images
        return cls([(*group, images) for group, images in counts.items()])

    @classmethod
    def stored_in(cls, processor: Any) -> Self | None:
        """Return the counts that a run has stored in its processor, or None if there are none."""
        groups = getattr(getattr(processor, "image_processor", None), COUNTS_KEY, None)
        return cls(groups) if groups else None

    def store_in(self, processor: Any) -> None:
        setattr(processor.image_processor, COUNTS_KEY, [list(group) for group in self.groups])

    @property
    def total(self) -> int:
        return sum(images for *_, images in self.groups)

    @property
    def padded(self) -> int:
        return sum(images for is_padded, _, images in self.groups if is_padded)

    @property
    def usual_edge(self) -> int | None:
        """Return the `longest_edge` that most images get, or None if it is never chosen for an image."""
        edges = Counter[int]()
        for _, edge, images in self.groups:
            if edge:
                edges[edge] += images
        return edges.most_common(1)[0][0] if edges else None

    def with_other_edge(self, processor: Any) -> int:
        """Return the number of images that get another `longest_edge` than this processor has."""
        size = processor.image_processor.size
        return sum(images for _, edge, images in self.groups if edge and edge != size["longest_edge"])

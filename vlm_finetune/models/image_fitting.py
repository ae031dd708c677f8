"""Defines `ImageFitting`, which says what a run does to an image before the model's processor gets it.

A model card contains the source of this class, so it may use only the names that `IMPORTS` provides. It is saved inside
the image processor's config. So whatever loads a run's processor also gets the run's pixels, and a processor that was
saved without it keeps its own. For the same reason, a change of the margin's place or colour needs a new field.
"""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

IMPORTS = "from typing import Any, NamedTuple\n\nimport numpy as np\nfrom PIL import Image\n"
FITTING_KEY, COUNTS_KEY = CONFIG_KEYS = "vlm_finetune_image_fitting", "vlm_finetune_training_images"
"""Our entries in an image processor's config: the `ImageFitting`, and the `FittedImages` of the training rows."""


class ImageFitting(NamedTuple):
    """Pads an image that the processor would stretch or crop badly, and chooses the size of its grid of tiles."""

    canvases: list[list[int]]
    """The long and the short side of each shape that the processor turns images into, the most elongated first."""
    max_stretch: float

    def canvas(self, size: tuple[int, int]) -> list[int] | None:
        """Return the first canvas that the image fits into when their long sides are equal."""
        return next(([long, short] for long, short in self.canvases if min(size) * long // max(size) <= short), None)

    def padded_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the image's size with its margins, which give it the shape of its canvas."""
        canvas = self.canvas(size)
        if canvas is None or max(size) * canvas[1] <= self.max_stretch * min(size) * canvas[0]:
            return size
        short = max(size) * canvas[1] // canvas[0]
        return max(size[0], short), max(size[1], short)

    def fitted_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size that `pad` gives. A very long image is scaled down, so that its margins fit in memory."""
        padded = self.padded_size(size)
        if padded == size or max(size) <= 2048:
            return padded
        long = min(max(size), int(2048 * (max(padded) / min(padded)) ** 0.5))
        short = long * min(padded) // max(padded)
        return (long, short) if size[0] > size[1] else (short, long)

    def pad(self, image: Image.Image) -> Image.Image:
        """Return an RGB image centred between margins that have the median colour of its border, if it needs them."""
        size = self.fitted_size(image.size)
        if size == image.size:
            return image
        scale = max(size) / max(image.size)
        image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
        pixels = np.asarray(image)
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        padded = Image.new("RGB", size, tuple(int(value) for value in np.median(border, axis=0)))
        padded.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
        return padded

    def longest_edge(self, size: tuple[int, int]) -> int | None:
        """Return the `longest_edge` that the processor needs for a padded image, or None if one serves all images."""
        canvas = self.canvas(size)
        return canvas[0] if canvas and self.canvases[0][0] != self.canvases[-1][0] else None


def set_longest_edge(processor: Any, edge: int) -> None:
    """Make the processor resize an image's long side to `edge`, and cut it into tiles if it is larger than one."""
    images = processor.image_processor
    images.size, images.do_image_splitting = {"longest_edge": edge}, edge > images.max_image_size["longest_edge"]


def fitting_of(processor: Any) -> ImageFitting:
    """Return the fitting that is stored in a processor. If it has none, return one that changes no image."""
    stored = getattr(getattr(processor, "image_processor", None), FITTING_KEY, None)
    return ImageFitting(**stored) if stored else ImageFitting([], 1)


def store_fitting(processor: Any, fitting: ImageFitting | None) -> None:
    """Store the fitting in the processor, with which it is saved, and remove what an earlier run stored there."""
    for key in CONFIG_KEYS:
        vars(processor.image_processor).pop(key, None)
    if fitting and fitting.canvases:
        setattr(processor.image_processor, FITTING_KEY, fitting._asdict())

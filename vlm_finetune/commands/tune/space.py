"""Defines the search space, as values around the defaults, and the moves in it that are tried first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import nn

from vlm_finetune.commands.tune.record import Point
from vlm_finetune.data.collate import tried_encoder
from vlm_finetune.data.encoding.image_tokens import ImageTokens
from vlm_finetune.data.row import BadRow
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.anatomy import connector_names, language_layers, patch_layer, used_blocks
from vlm_finetune.models.loading import outline_base
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import UserError

RATE, EPOCHS = "optimizer.lr", "trainer.max_epochs"
VISION, IMAGE_TOKENS = "model.train_vision_layers", "model.max_image_tokens"

RATE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
EPOCH_FACTORS = (1 / 2, 1, 2, 3, 4, 6)
VISION_LAYERS = (None, 0, 1, 2, 4)
IMAGE_BUDGETS = (64, 128, 256, 512, 1024, 2048)

Move = Mapping[str, int]
"""Says by how many places to go up or down in the values of each setting."""

NEIGHBOURS: dict[str, Move] = {
    "vision layers": {VISION: VISION_LAYERS.index(2)},
    "more epochs": {EPOCHS: +1},
    "larger images": {IMAGE_TOKENS: +1},
    "a higher rate": {RATE: +1},
    "a lower rate": {RATE: -1},
    "smaller images": {IMAGE_TOKENS: -1},
}
"""The trials that follow the defaults, in this order. Each moves from the best trial so far, so gains add up."""
FALLBACKS: dict[str, Move] = {
    "a much lower rate": {RATE: -len(RATE_FACTORS)},
    "the smallest images": {IMAGE_TOKENS: -len(IMAGE_BUDGETS)},
}
"""The trials that follow while all have failed. They cure a loss that diverges, and too little memory."""

_FIXED_BY = {
    RATE: ("optimizer.factory",),
    EPOCHS: ("trainer.max_steps",),
    VISION: (
        *("model.init_from", "model.full", "model.freeze_vision", "model.train_vision", "model.train_connector"),
        "lora.modules",
    ),
    IMAGE_TOKENS: ("model.init_from", "data.collate_fn"),
}
"""For each setting of the space, the other settings with which the user has decided it too."""
_SAMPLED_IMAGES = 10


@dataclass(frozen=True)
class Space:
    """Contains the values that each setting may take, and what is known of their costs before any trial."""

    values: dict[str, list[Any]]
    """The values of each setting, from the lowest to the highest. A fixed setting has only one."""
    start: Point
    pixels: dict[int, float]
    """The mean number of pixel values that the model gets for an image, by image budget. Empty if that is fixed."""
    layer_cost: float
    """The arithmetic that one trained vision layer adds to a step, as a share of the language model's."""

    @property
    def searched(self) -> list[str]:
        return [path for path, values in self.values.items() if len(values) > 1]

    def places(self, point: Point) -> dict[str, int]:
        """Return the position of each searched setting's value among its values."""
        return {path: self.values[path].index(point[path]) for path in self.searched}

    def at(self, places: Mapping[str, int]) -> Point:
        """Return the point whose values have these positions."""
        return self.start | {path: self.values[path][place] for path, place in places.items()}

    def moved(self, point: Point, move: Move) -> Point:
        """Return the point after a move, which stops at the ends of the values."""
        places = {path: place + move.get(path, 0) for path, place in self.places(point).items()}
        return self.at({path: min(max(place, 0), len(self.values[path]) - 1) for path, place in places.items()})

    def distance(self, point: Point, other: Point) -> int:
        """Return the most places by which two points differ in any one setting."""
        here, there = self.places(point), self.places(other)
        return max(abs(here[path] - there[path]) for path in here)

    def image_cost(self, point: Point) -> float:
        """Return a number in proportion to which the time to encode the images is expected to grow."""
        return self.pixels.get(point[IMAGE_TOKENS], 1.0)

    def step_cost(self, point: Point) -> float:
        """Return a number in proportion to which the time of a step is expected to grow."""
        return self.image_cost(point) * (1 + self.layer_cost * (point[VISION] or 0))


def space_around(data: FinetuneDataModule, chosen: set[str]) -> Space:
    """Return the space around the filled-in defaults. The user's settings, in `chosen`, stay as they are."""
    settings, has_images = data.settings, bool(len(data.splits[0].distinct_images()))
    start = {path: attrgetter(path)(settings) for path in (RATE, EPOCHS, VISION, IMAGE_TOKENS)}
    free = {path for path, others in _FIXED_BY.items() if chosen.isdisjoint([path, *others])}
    values: dict[str, list[Any]] = {path: [value] for path, value in start.items()}
    pixels, layer_cost = {}, 0.0
    if RATE in free:
        values[RATE] = [start[RATE] * factor for factor in RATE_FACTORS]
    if EPOCHS in free and start[EPOCHS]:
        values[EPOCHS] = sorted({max(round(start[EPOCHS] * factor), 1) for factor in EPOCH_FACTORS})
    if VISION in free and has_images:
        values[VISION], layer_cost = _vision_layers(data)
        if start[VISION] not in values[VISION]:
            start[VISION] = values[VISION][0]
    if IMAGE_TOKENS in free and has_images and not data.encoder.meets_clips and (pixels := _image_budgets(data)):
        values[IMAGE_TOKENS] = list(pixels)
        usual = data.encoder.spec.image_budget
        start[IMAGE_TOKENS] = max((budget for budget in pixels if budget <= usual), default=min(pixels))
    return Space(values, start, pixels, layer_cost)


def _vision_layers(data: FinetuneDataModule) -> tuple[list[int | None], float]:
    """Return the values of --train-vision-layers that this model takes, and `Space.layer_cost`."""
    model, train = outline_base(data.encoder.spec, data.settings.model), data.splits[0]
    if not connector_names(model):
        return [None], 0.0
    blocks, patches = used_blocks(model), patch_layer(model)
    counts = [count for count in VISION_LAYERS if (count or 0) <= len(blocks)]
    if data.settings.optimizer.vision_lr is not None:  # it needs something to train
        counts.remove(None)
    if not (blocks and patches and data.encoder.image_tokens):
        return counts, 1.0
    pixels = fmean(_pixel_values(data.encoder.image_tokens, size) for size in _image_sizes(data))
    all_patches = pixels / patches.weight[0].numel() * train.index.facts["image_count"][train.numbers].sum()
    all_tokens = train.index.facts["tokens"][train.numbers].sum()
    return counts, float(_weights(blocks[-1:]) * all_patches / (_weights(language_layers(model)) * all_tokens))


def _image_budgets(data: FinetuneDataModule) -> dict[int, float]:
    """Return the image budgets that are worth trying, each with the mean number of pixel values of an image.

    A budget is left out if it gives no more pixels than a smaller one, or if a smaller one shrinks no image.
    """
    settings, sizes = data.settings, _image_sizes(data)
    found: dict[int, float] = {}
    for budget in IMAGE_BUDGETS:
        try:
            spec = load_spec(replace(settings.model, max_image_tokens=budget))
            images = tried_encoder(spec, settings.data.train_on, settings.fast.plain).image_tokens
            assert images is not None, "rows with images are read only for a model that takes them"
            counts = [_pixel_values(images, size) for size in sizes]
        except (UserError, BadRow):  # the model cannot take these images at this budget
            continue
        if fmean(counts) > max(found.values(), default=0):
            found[budget] = fmean(counts)
        if all(
            count >= 3 * width * height
            and spec.family.page_scale(images.processor_for(images.fitted_size(width, height)), width, height) >= 1
            for count, (width, height) in zip(counts, sizes, strict=True)
        ):
            break
    return found


def _image_sizes(data: FinetuneDataModule) -> list[tuple[int, int]]:
    """Return the sizes of a few training images. A PDF page has the size at which the usual budget draws it."""
    train, images = data.splits[0], data.encoder.image_tokens
    assert images is not None
    numbers = train.distinct_images()
    files = map(train.index.image_file, numbers[:: len(numbers) // _SAMPLED_IMAGES + 1])
    return [(file.width, file.height) for file in map(images.at_budget, files)]


def _pixel_values(images: ImageTokens, size: tuple[int, int]) -> int:
    """Return how many numbers the vision tower gets for an image of this size."""
    return images.pixels(Image.new("RGB", size, "white"), torch.float32)["pixel_values"].numel()


def _weights(modules: list[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())

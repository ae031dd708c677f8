"""Sets a model's processor up for a run's image budget and padding."""

import copy
from typing import Any

from PIL import Image

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.models.families import Family
from vlm_finetune.models.image_fitting import ImageFitting, set_longest_edge, store_fitting
from vlm_finetune.models.processing import process_image

_STRIP_RATIO, _STRIP_HEIGHT = 64, 32
_STRIP_COLOUR = (230, 20, 200)  # far from the black, white and grey with which processors pad
_ROUNDING = 0.1
"""How much the values of one colour may differ after the processor has resized and normalised them."""


def set_up_images(processor: Any, family: Family, settings: ModelSettings) -> None:
    """Give the processor the run's image budget, and store the run's `ImageFitting` in it."""
    budget = settings.max_image_tokens or family.default_budget
    grids = family.tile_grids(processor, budget)
    family.apply_image_budget(processor, budget)
    if settings.max_stretch is None:
        store_fitting(processor, None)
        return
    if settings.family_table >= 3:
        family.pad_as_in_training(processor)
    if grids and grids[-1][0] > processor.image_processor.size["longest_edge"]:
        set_longest_edge(processor, grids[-1][0])  # the model is an export, whose own edge was lowered by a budget
    store_fitting(processor, ImageFitting(grids or _measured_canvases(processor, family), settings.max_stretch))


def _measured_canvases(processor: Any, family: Family) -> list[list[int]]:
    """Find the most elongated shape that the processor can show, by giving it a long strip of one colour.

    The list is empty if the strip keeps its shape or gets margins, and if the processor's output is not understood.
    """
    ratio = min(_STRIP_RATIO, family.most_elongated(processor) or _STRIP_RATIO)
    strip = Image.new("RGB", (ratio * _STRIP_HEIGHT, _STRIP_HEIGHT), _STRIP_COLOUR)
    try:
        pictures = family.pictures(processor, dict(process_image(processor, strip)), strip.size)
    except Exception:  # an unusual processor fails in a way of its own, and `tried_encoder` reports that
        return []
    if not pictures:
        return []
    colour = pictures[0][:, :1, :1].float()
    if any((picture - colour).abs().max() > _ROUNDING for picture in pictures):
        return []
    height = pictures[0].shape[1]
    widths = sorted(picture.shape[2] * height // picture.shape[1] for picture in pictures)
    width = max(sum(widths[1:] or widths), height)  # of several pictures, one is an overview and the others form a row
    return [] if 2 * width >= ratio * height else [[width, height]]


def with_longest_edge(processor: Any, edge: int | None) -> Any:
    """Return a copy of the processor that resizes images to this edge, or the processor itself if it does so."""
    if edge is None or edge == processor.image_processor.size["longest_edge"]:
        return processor
    changed = copy.copy(processor)
    changed.image_processor = copy.copy(processor.image_processor)
    set_longest_edge(changed, edge)
    return changed

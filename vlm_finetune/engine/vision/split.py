"""Runs the vision side in two halves: the frozen part before a `VisionCut`, and the tail after it.

Both halves are the model's own call for image features. The first half stops that call at the cut. The second half
makes the call again, with the frozen blocks skipped and their stored outputs put in their place. So the masks, the
positions, the windows, the pooling and the connector are the model's own, in every family.

The second half gets NaN for the pixels and for the outputs that were not stored. If a model reads one of those after
all, its features are NaN, and the start-up comparison cannot take the fault for rounding.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.engine.overrides import overridden
from vlm_finetune.models.families import Family, Features, Pixels
from vlm_finetune.models.vision_cut import VisionCut
from vlm_finetune.utils.ranks import to_device

# The names in a stored entry begin with one of these. For the last two, only the shape and the dtype are stored.
_OUTPUT, _INPUT, _UNREAD, _ONES = "output:", "input:", "unread:", "ones:"


class _ReachedCut(Exception):
    """Ends the model's call for image features, once all that is to be stored has been computed."""


def encode_whole(model: PreTrainedModel, family: Family, images: Sequence[Pixels]) -> list[Features]:
    """Run these images through the tower and the connector in one call."""
    return [family.encode_image(model, images[0])] if len(images) == 1 else family.encode_images(model, images)


def encode_to_cut(model: PreTrainedModel, family: Family, cut: VisionCut, images: Sequence[Pixels]) -> list[Features]:
    """Run these images up to the cut in one call. Return all that `encode_from_cut` needs of each, on the CPU."""
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs[name] = output.to("cpu", copy=True)
        if len(outputs) == len(cut.stored):
            raise _ReachedCut

    with ExitStack() as hooks, suppress(_ReachedCut):
        for name, module in cut.stored.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        encode_whole(model, family, images)

    entries = list(map(_without_pixels, images))
    sizes = [image["pixel_values"].numel() for image in images]
    for name, output in outputs.items():  # its first axis counts tiles or patches, image after image
        parts = output.split([len(output) * size // sum(sizes) for size in sizes])
        for entry, part in zip(entries, parts, strict=True):
            entry[_OUTPUT + name] = part
    return entries


def encode_from_cut(
    model: PreTrainedModel, family: Family, cut: VisionCut, entries: Sequence[Features], images: Sequence[Pixels]
) -> list[Features]:
    """Run the tail on these results of `encode_to_cut` in one call. `images` has the `stand_in_pixels` of each."""

    def stored_output(name: str, *args: Any, **kwargs: Any) -> Tensor:
        device = _first_argument(args, kwargs).device
        return torch.cat([to_device(entry[_OUTPUT + name], device) for entry in entries])

    def unknown_output(*args: Any, **kwargs: Any) -> Tensor:
        return torch.full_like(_first_argument(args, kwargs), torch.nan)

    given = {module: partial(stored_output, name) for name, module in cut.stored.items()}
    with overridden({**given, **dict.fromkeys(cut.skipped, unknown_output)}):
        return encode_whole(model, family, images)


def stand_in_pixels(entry: Features, device: torch.device) -> Pixels:
    """Return the processor's tensors for a stored image, with NaN for its pixels. The image is not decoded again."""
    pixels = {}
    for key, value in entry.items():
        name = key.partition(":")[2]
        if key.startswith(_INPUT):
            pixels[name] = value
        elif key.startswith((_UNREAD, _ONES)):
            fill = 1 if key.startswith(_ONES) else torch.nan
            pixels[name] = torch.full(value.shape[1:], fill, dtype=value.dtype, device=device)
    return pixels


def _without_pixels(image: Pixels) -> Features:
    """Return what `stand_in_pixels` needs to know of an image's tensors."""
    entry = {}
    for name, value in image.items():
        shape_alone = torch.empty(0, *value.shape, dtype=value.dtype)
        if name == "pixel_values":
            entry[_UNREAD + name] = shape_alone
        elif (value == 1).all():  # a mask of the pixels can be nearly as large as the features
            entry[_ONES + name] = shape_alone
        else:
            entry[_INPUT + name] = value.cpu()
    return entry


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the hidden states among a block's arguments. Some towers pass them by keyword."""
    return next(iter([*args, *kwargs.values()]))

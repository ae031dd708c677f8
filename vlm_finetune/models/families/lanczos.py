"""Reproduces torchvision's Lanczos resizing bit for bit, for versions of torchvision that lack it (before 0.27).

Without this, transformers resizes with Pillow, which rounds a few pixels in a thousand the other way. That moves
SmolVLM's losses by several parts in 10,000.
"""

from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from transformers.image_processing_backends import PilBackend

_LOBES = 3


def resize(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize an image of shape (channels, height, width). The width comes first, and each axis is rounded to 8 bits."""
    pixels = torch.tensor(image)
    for axis, size in ((2, width), (1, height)):
        if pixels.shape[axis] != size:
            lines = pixels.transpose(0, axis)
            mixed = _weights(len(lines), size) @ lines.flatten(1).double()
            pixels = mixed.add_(0.5).clamp_(0, 255).byte().unflatten(1, lines.shape[1:]).transpose(0, axis)
    return pixels.contiguous().numpy()


def _weights(old: int, new: int) -> torch.Tensor:
    """Return the sparse matrix of shape (new, old) that resamples a line of `old` pixels to `new` pixels.

    Its values are rounded as if to the 16-bit integers that torchvision computes with.
    """
    stretch = max(old / new, 1)  # the filter widens when the image shrinks
    centres = (np.arange(new)[:, None] + 0.5) * (old / new)
    sources = np.floor(centres - _LOBES * stretch).astype(np.int64) + np.arange(int(2 * _LOBES * stretch) + 2)
    distances = (sources + 0.5 - centres) / stretch
    used = (abs(distances) < _LOBES) & (sources >= 0) & (sources < old)
    weights = np.sinc(distances) * np.sinc(distances / _LOBES) * used
    weights /= weights.sum(1, keepdims=True)
    # The fixed-point unit is the largest power of two at which every weight still fits in a 16-bit integer.
    unit = next((2.0**bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 2.0**22)
    values = np.trunc(weights * unit + np.copysign(0.5, weights))[used] / unit
    indices = torch.tensor(np.stack([np.nonzero(used)[0], sources[used]]))
    return torch.sparse_coo_tensor(indices, values, (new, old), check_invariants=False)


class _Backend(PilBackend):
    """Resizes as transformers' Pillow backend does, but with the exact filter where Lanczos is asked for."""

    def resize(self, image: Any, size: Any, resample: Any = None, **options: Any) -> Any:
        if resample == Image.Resampling.LANCZOS and image.dtype == np.uint8 and size.height and size.width:
            return resize(image, size.height, size.width)
        return super().resize(image, size, resample, **options)


# These two classes have the names of their parents, since a processor is saved under its class's name.
class Idefics3ImageProcessorPil(transformers.Idefics3ImageProcessorPil, _Backend):
    """Prepares Idefics3's images with the exact Lanczos filter."""


class SmolVLMImageProcessorPil(transformers.SmolVLMImageProcessorPil, _Backend):
    """Prepares SmolVLM's images with the exact Lanczos filter."""


def with_exact_lanczos(images: Any) -> Any:
    """Return a copy of a Pillow-based image processor that uses the exact filter. Return any other one unchanged."""
    for replacement in (Idefics3ImageProcessorPil, SmolVLMImageProcessorPil):
        if type(images) is replacement.__base__:
            return replacement.from_dict(images.to_dict())
    return images

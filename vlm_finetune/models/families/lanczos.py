"""torchvision's Lanczos filter, to the bit, for a torchvision that has none (before 0.27).

transformers then resizes with Pillow, which rounds a few pixels in a thousand the other way. That moves SmolVLM's
losses by several parts in 10,000.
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
    """Channels first. Each axis is rounded to 8 bits in its turn, the width first."""
    pixels = torch.tensor(image)
    for axis, size in ((2, width), (1, height)):
        if pixels.shape[axis] != size:
            lines = pixels.transpose(0, axis)
            mixed = _weights(len(lines), size) @ lines.flatten(1).double()
            pixels = mixed.add_(0.5).clamp_(0, 255).byte().unflatten(1, lines.shape[1:]).transpose(0, axis)
    return pixels.contiguous().numpy()


def _weights(old: int, new: int) -> torch.Tensor:
    """A sparse matrix. Its values are rounded as if to the 16-bit integers that torchvision computes with."""
    stretch, centres = max(old / new, 1), (np.arange(new)[:, None] + 0.5) * (old / new)
    sources = np.floor(centres - _LOBES * stretch).astype(np.int64) + np.arange(int(2 * _LOBES * stretch) + 2)
    distances = (sources + 0.5 - centres) / stretch
    used = (abs(distances) < _LOBES) & (sources >= 0) & (sources < old)
    weights = np.sinc(distances) * np.sinc(distances / _LOBES) * used
    weights /= weights.sum(1, keepdims=True)
    unit = next((2.0**bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 2.0**22)
    values = np.trunc(weights * unit + np.copysign(0.5, weights))[used] / unit
    places = torch.tensor(np.stack([np.nonzero(used)[0], sources[used]]))
    return torch.sparse_coo_tensor(places, values, (new, old), check_invariants=False)


class _Backend(PilBackend):
    def resize(self, image: Any, size: Any, resample: Any = None, **options: Any) -> Any:
        if resample == Image.Resampling.LANCZOS and image.dtype == np.uint8 and size.height and size.width:
            return resize(image, size.height, size.width)
        return super().resize(image, size, resample, **options)


# They keep their names, under which they are saved.
class Idefics3ImageProcessorPil(transformers.Idefics3ImageProcessorPil, _Backend):
    pass


class SmolVLMImageProcessorPil(transformers.SmolVLMImageProcessorPil, _Backend):
    pass


def with_exact_lanczos(images: Any) -> Any:
    """Any other image processor comes back as it is."""
    own = {each.__base__: each for each in (Idefics3ImageProcessorPil, SmolVLMImageProcessorPil)}.get(type(images))
    return own.from_dict(images.to_dict()) if own else images

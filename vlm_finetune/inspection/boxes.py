"""Warns of boxes in pixels of an image that the model sees at another size."""

import re
from contextlib import suppress

from vlm_finetune.data.batching.splits import Split
from vlm_finetune.models.spec import ModelSpec

SAMPLED_ROWS = 2000
_NUMBER = r"\s*\d+(?:\.\d+)?\s*"
_PAIR = f"{_NUMBER},{_NUMBER}"
_COORDINATES = re.compile(
    rf"[\[(>]{_PAIR},{_PAIR}[\])<]|[\[(]{_PAIR}[\])]\s*,\s*[\[(]{_PAIR}[\])]"
    rf"|(?:point|coordinate|click|box)\w*\W{{1,20}}{_PAIR}|\bx_?(?:1|min)?[\"']?\s*[=:]\s*\"?\d+\W+y",
    re.IGNORECASE,
)


def box_warnings(split: Split, spec: ModelSpec) -> list[str]:
    """At most one, about the first such row in an even sample."""
    if spec.family.box_frame(spec.processor, 100, 100) is None:
        return []
    for number in split.numbers[:: max(len(split) // SAMPLED_ROWS, 1)]:
        row = split.index.row(number)
        for image in row.images if any(_COORDINATES.search(turn.text) for turn in row.turns) else ():
            with suppress(ValueError):  # too thin for the processor, so it is padded first
                seen = spec.family.box_frame(spec.processor, image.width, image.height)
                if seen and seen != (image.width, image.height):
                    return [
                        f"{row.location} has boxes or points, and its image of {image.width} x {image.height} is "
                        f"resized to {seen[0]} x {seen[1]}. This model reads them as pixels of the resized image, and "
                        "they are trained as written. Scale them to that size, which --max-image-tokens changes."
                    ]
    return []

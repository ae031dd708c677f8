"""Writes the parts of a model card that repeat what training did to images: the code, and a warning."""

import inspect
from textwrap import indent
from typing import Any

from vlm_finetune.data.fitted_images import FittedImages
from vlm_finetune.models.image_fitting import IMPORTS, ImageFitting, fitting_of, set_longest_edge
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.terminal import counted

_WHITE_MARGIN = """\
least = (max(image.size) + {ratio} - 1) // {ratio}  # the processor cannot take a thinner image
size = max(image.width, least{least_width}), max(image.height, least)
image = ImageOps.pad(image, size, color="white")
"""


def preparation_code(spec: ModelSpec, has_processor: bool) -> str:
    """Return the code of a function `prepare`, or "" if the run gives every image to the processor as it is.

    The function needs nothing around it, so that users can copy it. With `has_processor`, it takes the processor too,
    and sets its size for the image.
    """
    if not spec.reads_images:
        return ""
    fitting, ratio = fitting_of(spec.processor), spec.family.most_elongated(spec.processor)
    definitions, steps = ["from PIL import ImageOps\n"] if ratio else [], ""
    if fitting.canvases:
        definitions += [IMPORTS, inspect.getsource(ImageFitting)]
        steps += f"fitting = {fitting!r}\nimage = fitting.pad(image)\n"
    if has_processor and fitting.longest_edge((1, 1)):
        definitions.append(inspect.getsource(set_longest_edge))
        steps += "set_longest_edge(processor, fitting.longest_edge(image.size))\n"
    if ratio:
        width = spec.family.least_width(spec.processor, 1)
        least_width = f", {width} if image.height < {width} else 0" if width else ""
        steps += _WHITE_MARGIN.format(ratio=ratio, least_width=least_width)
    if not steps:
        return ""
    body = "\n".join(['"""Prepare an upright RGB image as training did."""', *definitions, f"{steps}return image\n"])
    return f"def prepare({'image, processor' if has_processor else 'image'}):\n{indent(body, '    ')}"


def server_warning(processor: Any) -> str:
    """Return a warning if a server with only this processor would show the training images otherwise, or else ""."""
    counts = FittedImages.stored_in(processor)
    if counts is None:  # such as for a checkpoint of a run that has not finished
        unknown = "Training may have padded images. `prepare` in the model card does so, and other servers do not."
        return unknown if fitting_of(processor).canvases else ""
    sentences, of_all = [], f"of the {counted(counts.total, 'training image')}"
    if counts.padded:
        sentences.append(
            f"Training padded {counts.padded:,} {of_all}. Other servers, such as vLLM and llama.cpp, do not. "
            "Pad each image as `prepare` in the model card does, before you send it to one."
        )
    if resized := counts.with_other_edge(processor):
        sentences.append(
            f"In training, {resized:,} {of_all} had another `longest_edge` than the saved processor has. A server that "
            "keeps one size for all images cuts such images into other tiles, so its answers may differ."
        )
    return "\n".join(sentences)

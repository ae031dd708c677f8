"""Works out which tokens stand for an image in a row, by asking the model's processor and config."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace
from math import ceil
from typing import Any
from weakref import WeakKeyDictionary

import torch
from PIL import Image, ImageOps

from vlm_finetune.data.encoding.chat_format import ChatFormat
from vlm_finetune.data.row import BadRow, MediaFile, Row, VideoFile
from vlm_finetune.models.families import Pixels
from vlm_finetune.models.image_fitting import fitting_of
from vlm_finetune.models.image_processing import with_longest_edge
from vlm_finetune.models.processing import image_placeholder, process_image
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError, first_line

PROBE_SIZES = ((2048, 2048), (2048, 1024), (1024, 2048))
"""Sizes of large test images, which make a processor use all the tiles that it can."""

_MARKER_ATTRIBUTE = re.compile(r"(image|video|vision|boi|eoi).*_token_(id|index)$")
_MAX_CACHED_SIZES = 4096
_LONGEST_PAGE_SIDE = 8192
_AMONG_OTHERS = "-among_others"
_marker_ids_by_processor: WeakKeyDictionary[Any, frozenset[int]] = WeakKeyDictionary()


class ImageTokens:
    """Turns an image's size into the text of its tokens, and an image into the processor's pixel tensors."""

    def __init__(self, spec: ModelSpec, chat: ChatFormat) -> None:
        self._spec = spec
        self.fitting = fitting_of(spec.processor)
        self._expansions: dict[Hashable, str] = {}
        self.placeholder = image_placeholder(spec.processor)
        """The text that the chat template writes for one image."""
        if not self.placeholder:
            raise UserError(f"The processor of {spec.name} names no image token, so images have no place in a chat.")
        without_image, with_image = chat.without_and_with_image()
        with_image = with_image.replace(self.placeholder, self.expansion(*PROBE_SIZES[0]))
        self.marker_ids = _marker_ids(spec.tokenizer, without_image, with_image, spec.config.to_dict())
        """The image and video tokens, and the control tokens around them. They never carry loss."""
        markers = {self.placeholder, *spec.tokenizer.convert_ids_to_tokens(sorted(self.marker_ids))}
        self._typed_marker = re.compile("|".join(map(re.escape, sorted(filter(None, markers)))))

    def expansion(self, width: int, height: int, among_others: bool = False) -> str:
        """Return the text that the processor puts in place of an image of this size. No image is decoded.

        `among_others` says that the processor shrinks the image because its row has several.
        """
        width, height = self.fitted_size(width, height)
        processor = self.processor_for((width, height))
        try:
            key = among_others or (self._spec.family.size_class(processor, width, height),)
            if key not in self._expansions:
                if len(self._expansions) >= _MAX_CACHED_SIZES:
                    self._expansions.clear()
                self._expansions[key] = _expand(processor, Image.new("RGB", (width, height), "white"), among_others)
        except (ValueError, ZeroDivisionError) as error:
            raise BadRow(f"the model cannot take an image of {width}x{height}: {first_line(error)}") from error
        return self._expansions[key]

    def at_budget(self, image: MediaFile) -> MediaFile:
        """Scale a PDF page to the largest size that the processor can use. Return any other image unchanged."""
        if not image.is_scalable:
            return image
        scale = self.budget_scale(image.width, image.height)
        return image.scaled(min(scale, _LONGEST_PAGE_SIDE / max(image.width, image.height)))

    def budget_scale(self, width: int, height: int) -> float:
        """Return the factor by which an image of this size must be scaled to fill the image budget."""
        return self._spec.family.page_scale(self.processor_for((width, height)), width, height)

    def in_row(self, row: Row) -> Row:
        """Return the row with each image as the model gets it: pages scaled, and changed images marked."""
        row = row.with_images(lambda image: self._marked(self.at_budget(image)))
        stills = [image for image in row.images if not isinstance(image, VideoFile)]
        if self._spec.family.shrinks_several_images and len(stills) > 1:
            return row.with_images(_marked_among_others)
        return row

    def _marked(self, image: MediaFile) -> MediaFile:
        """Add to an image's digest what the fitting does to it, so that its stored features get their own name."""
        if isinstance(image, VideoFile):
            return image
        size = self.fitting.fitted_size((image.width, image.height))
        padding = "" if size == (image.width, image.height) else f"-padded.{size[0]}x{size[1]}"
        edge = "" if self.processor_for(size) is self._spec.processor else f"-edge.{self.fitting.longest_edge(size)}"
        return replace(image, digest=image.digest + padding + edge) if padding or edge else image

    def processor_for(self, size: tuple[int, int]) -> Any:
        """Return the processor that gives a fitted image of this size the grid of tiles that fits the budget."""
        return with_longest_edge(self._spec.processor, self.fitting.longest_edge(size))

    def most_per_image(self) -> int:
        """Return the number of image tokens that a large image takes."""
        spec, sizes = self._spec, [*PROBE_SIZES, *self.fitting.canvases]
        texts = (self.expansion(width, height) for width, height in sizes)
        in_text = max(_ids(spec.tokenizer, text).count(spec.image_token_id) for text in texts)
        return spec.family.tokens_outside_text(spec.config) or in_text

    def refuse_typed_markers(self, text: str) -> None:
        """Raise `BadRow` if the data's text contains an image token or a marker."""
        typed = self._typed_marker.search(text)
        if typed:
            raise BadRow(f"the text contains {typed[0]}, which this model reads as part of an image. Remove it.")

    def pixels(self, image: Image.Image, dtype: torch.dtype, among_others: bool = False) -> Pixels:
        """Return the processor's tensors for one image, without the tensors that describe the text."""
        image = self.fitted(image)
        processed = process_image(self.processor_for(image.size), image, among_others)
        per_token = {*self._spec.tokenizer.model_input_names, "token_type_ids", "mm_token_type_ids", "labels"}
        pixels = {name: value for name, value in processed.items() if name not in per_token}
        if among_others:
            pixels = {name: value[:1] for name, value in pixels.items()}
        return cast_pixels(pixels, dtype)

    def fitted(self, image: Image.Image) -> Image.Image:
        """Return the image as the processor gets it, with margins if it would be distorted badly or refused."""
        return self.accepted(self.fitting.pad(image))

    def accepted(self, image: Image.Image) -> Image.Image:
        """Return the image, with a white margin if it is too thin or too small for the processor."""
        size = self.accepted_size(*image.size)
        return image if size == image.size else ImageOps.pad(image, size, color="white")

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that an image of this size has after `fitted`."""
        return self.accepted_size(*self.fitting.fitted_size((width, height)))

    def accepted_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that an image of this size has after `accepted`."""
        family, processor = self._spec.family, self._spec.processor
        ratio = family.most_elongated(processor)
        shortest_side = ceil(max(width, height) / ratio) if ratio else 0
        return max(width, shortest_side, family.least_width(processor, height)), max(height, shortest_side)


def _marked_among_others(image: MediaFile) -> MediaFile:
    return image if isinstance(image, VideoFile) else replace(image, digest=image.digest + _AMONG_OTHERS)


def is_among_others(image: MediaFile) -> bool:
    """Return whether the processor shrinks this image because its row has others. Its digest then says so."""
    return image.digest.endswith(_AMONG_OTHERS)


def cast_pixels(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Cast the floating-point inputs, such as `pixel_values`, to the run's dtype. Integer inputs stay as they are."""
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}


def processor_marker_ids(processor: Any) -> frozenset[int]:
    """Return the ids of the image tokens and their markers, for a caller that has a processor but no model config.

    The result is cached, because a `collate_fn` may ask for it at every call.
    """
    if processor not in _marker_ids_by_processor:
        _marker_ids_by_processor[processor] = _find_processor_marker_ids(processor)
    return _marker_ids_by_processor[processor]


def _find_processor_marker_ids(processor: Any) -> frozenset[int]:
    tokenizer, placeholder = processor.tokenizer, image_placeholder(processor)
    without_image, with_image = "", placeholder
    if processor.chat_template:
        text = {"type": "text", "text": "question"}
        without_image, with_image = (
            processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
            for content in ([text], [{"type": "image"}, text])
        )
    with_image = with_image.replace(placeholder, _expand(processor, Image.new("RGB", PROBE_SIZES[0], "white")))

    # The processor and the tokenizer name the same tokens as the config does, as `video_token` for `video_token_id`.
    vocabulary = tokenizer.get_added_vocab()
    attributes = {**tokenizer.special_tokens_map, **vars(processor)}
    declared = attributes | {f"{name}_id": vocabulary.get(str(value)) for name, value in attributes.items()}
    ids = _marker_ids(tokenizer, without_image, with_image, declared)

    # Tiles have numbered markers, such as <row_1_col_2>. An image of another shape has other numbers.
    patterns = {re.sub(r"\d+", "0", token) for token, token_id in vocabulary.items() if token_id in ids}
    return frozenset(token_id for token, token_id in vocabulary.items() if re.sub(r"\d+", "0", token) in patterns)


def _marker_ids(tokenizer: Any, without_image: str, with_image: str, declared: Mapping[str, Any]) -> frozenset[int]:
    """Return the ids of the image and video tokens and of their markers. This is the one definition of that set.

    They are the control tokens that a prompt has only when it shows an image, and the control tokens that `declared`
    has under a name such as `image_token_id` or `vision_start_token_id`.
    """
    control_ids = {token_id for token, token_id in tokenizer.get_added_vocab().items() if token.strip()}
    added_by_image = set(_ids(tokenizer, with_image)) - set(_ids(tokenizer, without_image))
    named = {value for name, value in declared.items() if _MARKER_ATTRIBUTE.search(name) and isinstance(value, int)}
    return frozenset((added_by_image | named) & control_ids)


def _expand(processor: Any, image: Image.Image, among_others: bool = False) -> str:
    """Return the text that the processor puts in place of this image's placeholder."""
    processed = process_image(processor, image, among_others, return_text_replacement_offsets=True)
    offsets = processed.get("text_replacement_offsets")
    if offsets:
        return str(offsets[0][0]["replacement"])
    tokenizer = processor.tokenizer
    ids = processed["input_ids"][0].tolist()
    return str(tokenizer.decode([token for token in ids if token != tokenizer.bos_token_id]))


def _ids(tokenizer: Any, text: str) -> list[Any]:
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])

"""What an image becomes in a row's tokens, learnt from the processor and the config."""

import re
from collections.abc import Hashable
from dataclasses import replace
from math import ceil
from typing import Any

import torch
from PIL import Image, ImageOps

from vlm_finetune.data.encoding.chat_format import ChatFormat
from vlm_finetune.data.row import BadRow, MediaFile, Row
from vlm_finetune.models.families import Pixels
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError, first_line

_MARKER_ATTRIBUTE = re.compile(r"(image|video|vision|boi|eoi).*_token_(id|index)$")
_REMEMBERED_SIZES = 4096
_LONGEST_PAGE_SIDE = 8192
_AMONG_OTHERS = "-among_others"
PROBE_SIZES = ((2048, 2048), (2048, 1024), (1024, 2048))


class ImageTokens:
    def __init__(self, spec: ModelSpec, chat: ChatFormat) -> None:
        self._spec = spec
        self._expansions: dict[Hashable, str] = {}
        placeholder = getattr(spec.processor, "image_placeholder_token", None)  # where it is not the token that repeats
        self.placeholder = str(placeholder or getattr(spec.processor, "image_token", None) or "")
        if not self.placeholder:
            raise UserError(f"The processor of {spec.name} names no image token, so images have no place in a chat.")
        self.marker_ids = self._find_marker_ids(chat)
        """Image tokens, and the control tokens that stand around them."""
        markers = {self.placeholder, *spec.tokenizer.convert_ids_to_tokens(sorted(self.marker_ids))}
        self._typed_marker = re.compile("|".join(map(re.escape, sorted(filter(None, markers)))))

    def expansion(self, width: int, height: int, among_others: bool = False) -> str:
        """The text that the processor puts in place of an image of this size. No image is decoded."""
        width, height = self.fitted_size(width, height)
        try:
            key = among_others or (self._spec.family.size_class(self._spec.processor, width, height),)
            if key not in self._expansions:
                if len(self._expansions) >= _REMEMBERED_SIZES:
                    self._expansions.clear()
                self._expansions[key] = self._expand(Image.new("RGB", (width, height), "white"), among_others)
        except (ValueError, ZeroDivisionError) as error:
            raise BadRow(f"the model cannot take an image of {width}x{height}: {first_line(error)}") from error
        return self._expansions[key]

    def at_budget(self, image: MediaFile) -> MediaFile:
        """A PDF's page, at the size that the processor has use for. Any other image as it is."""
        if not image.is_scalable:
            return image
        scale = self._spec.family.page_scale(self._spec.processor, image.width, image.height)
        return image.scaled(min(scale, _LONGEST_PAGE_SIDE / max(image.width, image.height)))

    def in_row(self, row: Row) -> Row:
        """With each image as the model is to get it there."""
        row = row.with_images(self.at_budget)
        if self._spec.family.shrinks_several_images and len(row.images) > 1:
            return row.with_images(lambda image: replace(image, digest=image.digest + _AMONG_OTHERS))
        return row

    def most_per_image(self) -> int:
        """The image tokens that a large image takes."""
        counted = self._spec.image_token_id
        in_text = max(self._ids(self.expansion(*size)).count(counted) for size in PROBE_SIZES)
        return self._spec.family.tokens_outside_text(self._spec.config) or in_text

    def refuse_typed_markers(self, text: str) -> None:
        if typed := self._typed_marker.search(text):
            raise BadRow(f"the text holds {typed[0]}, which this model reads as part of an image. Remove it.")

    def pixels(self, image: Image.Image, dtype: torch.dtype, among_others: bool = False) -> Pixels:
        """The processor's tensors for one image, without those that describe the text."""
        prepared = self._process(self.fitted(image), among_others, return_tensors="pt")
        per_token = {*self._spec.tokenizer.model_input_names, "token_type_ids", "mm_token_type_ids", "labels"}
        pixels = {name: value for name, value in prepared.items() if name not in per_token}
        return cast_pixels({name: value[:1] for name, value in pixels.items()} if among_others else pixels, dtype)

    def fitted(self, image: Image.Image) -> Image.Image:
        """The image, with a white margin if it is too thin or too small for the processor."""
        size = self.fitted_size(*image.size)
        return image if size == image.size else ImageOps.pad(image, size, color="white")

    def fitted_size(self, width: int, height: int) -> tuple[int, int]:
        family, processor = self._spec.family, self._spec.processor
        ratio = family.most_elongated(processor)
        least = ceil(max(width, height) / ratio) if ratio else 0
        return max(width, least, family.least_width(processor, height)), max(height, least)

    def _process(self, image: Image.Image, among_others: bool, **options: Any) -> Any:
        text, images = self.placeholder * (1 + among_others), [image] * (1 + among_others)
        return self._spec.processor(text=[text], images=[images], add_special_tokens=False, **options)

    def _expand(self, image: Image.Image, among_others: bool) -> str:
        prepared = self._process(image, among_others, return_text_replacement_offsets=True, return_tensors="pt")
        if offsets := prepared.get("text_replacement_offsets"):
            return str(offsets[0][0]["replacement"])
        tokenizer = self._spec.tokenizer
        ids = prepared["input_ids"][0].tolist()
        return str(tokenizer.decode([token for token in ids if token != tokenizer.bos_token_id]))

    def _ids(self, text: str) -> list[Any]:
        return list(self._spec.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _find_marker_ids(self, chat: ChatFormat) -> frozenset[int]:
        tokenizer = self._spec.tokenizer
        without_image, with_image = chat.without_and_with_image()
        expanded = with_image.replace(self.placeholder, self.expansion(*PROBE_SIZES[0]))
        control = {number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        seen = (set(self._ids(expanded)) - set(self._ids(without_image))) & control
        declared = {
            value
            for name, value in self._spec.config.to_dict().items()
            if _MARKER_ATTRIBUTE.search(name) and isinstance(value, int) and value in control
        }
        return frozenset(seen | declared)


def is_among_others(image: MediaFile) -> bool:
    """Whether the processor shrinks it for the other images of its row. It then has a digest of its own."""
    return image.digest.endswith(_AMONG_OTHERS)


def cast_pixels(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}

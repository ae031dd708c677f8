"""The stock batch: the processor's own output, padded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_finetune.data.batch import Labels, MicroBatch
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.image_tokens import cast_pixels, is_among_others, processor_marker_ids
from vlm_finetune.data.media.clips import load_frames, load_picture
from vlm_finetune.data.row import BadRow, MediaFile, VideoFile
from vlm_finetune.models.families.base import Features, Pixels, joined
from vlm_finetune.utils.errors import RunError, UserError

Side = Literal["left", "right"]
_TOKEN_TYPES = "mm_token_type_ids"


@dataclass(frozen=True)
class PreparedRow(EncodedRow):
    """A row whose images were loaded in advance, so that collating it opens no file.

    The server prepares its requests outside the model's thread. The dictionaries are keyed by an image's digest.
    """

    pictures: dict[str, Image.Image] = field(default_factory=dict)
    pixels: dict[str, Pixels] = field(default_factory=dict)
    features: dict[str, Features] = field(default_factory=dict)
    """The server's store still finds these features for as long as the row refers to them."""
    batch: MicroBatch | None = None
    """The finished stock batch of this row alone. Such a row cannot share a batch."""


def needs_own_batch(row: EncodedRow) -> bool:
    return isinstance(row, PreparedRow) and row.batch is not None


@dataclass
class StockCollator:
    encoder: RowEncoder
    dtype: torch.dtype
    padding_side: Side = "right"

    def __call__(self, rows: list[EncodedRow]) -> MicroBatch:
        if len(rows) == 1 and isinstance(rows[0], PreparedRow) and rows[0].batch is not None:
            return rows[0].batch
        if self.encoder.spec.is_seq2seq:
            return self._two_sided(rows)
        inputs = padded_inputs(rows, self.encoder, self.padding_side)
        if any(isinstance(image, VideoFile) for row in rows for image in row.images):
            inputs |= self._with_clips(rows, inputs["input_ids"])
        elif self.encoder.spec.family.has_prefix:  # its processor takes no rendered chat, and no row without an image
            pixels = [read_pixels(image, row, self.encoder, self.dtype) for row in rows for image in row.images]
            inputs |= joined(pixels) if pixels else {}
        elif any(row.images for row in rows):
            inputs = self._process(rows, inputs)
        elif not self.encoder.spec.has_own_family and _TOKEN_TYPES in self.encoder.spec.processor.model_input_names:
            inputs[_TOKEN_TYPES] = torch.zeros_like(inputs["input_ids"])  # some models refuse to train without
        return MicroBatch(rows, inputs, Labels.of_padded(rows, inputs["input_ids"].shape[1]))

    def _two_sided(self, rows: list[EncodedRow]) -> MicroBatch:
        """An encoder is padded on the right even for generation, as its positions may be absolute."""
        pad = self.encoder.spec.tokenizer.pad_token_id
        inputs = pad_rows([row.input_ids[: row.source_length] for row in rows], pad, "right")
        decoder = pad_rows([row.input_ids[row.source_length :] for row in rows], pad, "right")
        if width := decoder["input_ids"].shape[1]:
            inputs |= {f"decoder_{name}": value for name, value in decoder.items()}
        return MicroBatch(rows, inputs, Labels.of_padded(rows, width))

    def _with_clips(self, rows: list[EncodedRow], input_ids: Tensor) -> dict[str, Tensor]:
        """Each medium goes through the processor alone, which gives all clips of a call one budget.

        SmolVLM2's would also drop the images of a call that has a clip.
        """
        assert self.encoder.video_tokens is not None
        in_clip = torch.zeros_like(input_ids, dtype=torch.bool)
        for own, row in zip(in_clip, rows, strict=True):
            padding = len(own) - len(row) if self.padding_side == "left" else 0
            for image, (start, stop) in zip(row.images, row.image_spans, strict=True):
                own[padding + start : padding + stop] = isinstance(image, VideoFile)
        pixels = [[read_pixels(image, row, self.encoder, self.dtype) for image in row.images] for row in rows]
        return self.encoder.video_tokens.format.stock_inputs(self.encoder.spec.processor, input_ids, in_clip, pixels)

    def _process(self, rows: list[EncodedRow], padded: dict[str, Tensor]) -> dict[str, Tensor]:
        """The processor's own tensors, whose tokens must be the ones that the labels were made for."""
        assert self.encoder.image_tokens is not None
        fitted = self.encoder.image_tokens.fitted
        processed = self.encoder.spec.processor(
            text=[row.text for row in rows],
            images=[[fitted(read_image(image, row)) for image in row.images] for row in rows],
            add_special_tokens=self.encoder.adds_special_tokens(next(row.text for row in rows if row.images)),
            padding=True,
            padding_side=self.padding_side,
            return_tensors="pt",
        )
        full_shape, width = processed["input_ids"].shape, padded["input_ids"].shape[1]
        places, real = torch.arange(width).expand(len(rows), width), padded["attention_mask"].bool()
        if any(row.drawn for row in rows):  # they are text, as the last token of their prompt is
            lasts = torch.tensor([len(row) - row.drawn - 1 for row in rows])[:, None]
            places, real = places.minimum(lasts), places <= lasts
        # A truncated row is shorter than its text.
        taken = torch.arange(len(rows))[:, None], places.clamp(max=full_shape[1] - 1)
        per_token = {name for name, value in processed.items() if value.shape[:2] == full_shape and "pixel" not in name}
        inputs = {name: value[taken] if name in per_token else value for name, value in processed.items()}
        if full_shape[1] <= places.max() or not torch.equal(inputs["input_ids"][real], padded["input_ids"][real]):
            where = ", ".join(row.location for row in rows)
            raise RunError(f"The processor's tokens differ from those that the labels were made for, in: {where}.")
        return cast_pixels(inputs | padded, self.dtype)


def skipped_token_ids(processor: Any) -> Tensor:
    """Return the ids of the tokens that should carry no loss, for use in a `collate_fn` of your own.

    These are the padding token, the image and video tokens, and the markers around them:

        labels[torch.isin(labels, skipped_token_ids(processor))] = -100

    If a tokenizer pads with its end token, this masks the end token too, and the model never learns to stop. For such
    a model, give the end tokens their labels back where `attention_mask` is 1.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    ids = set(processor_marker_ids(processor)) if hasattr(processor, "image_processor") else set()
    if tokenizer.pad_token_id is not None:
        ids.add(tokenizer.pad_token_id)
    return torch.tensor(sorted(ids), dtype=torch.long)


def padded_inputs(rows: Sequence[EncodedRow], encoder: RowEncoder, side: Side) -> dict[str, Tensor]:
    """All but the images."""
    inputs = pad_rows([row.input_ids for row in rows], encoder.spec.tokenizer.pad_token_id, side)
    if encoder.spec.family.has_prefix:
        types = [(torch.arange(len(row)) >= row.prefix_length).long() for row in rows]
        inputs["token_type_ids"] = pad_sequence(types, batch_first=True, padding_value=1, padding_side=side)
    return inputs


def pad_rows(rows: Sequence[NDArray[np.int64]], pad_token_id: int, side: Side) -> dict[str, Tensor]:
    ids = [torch.from_numpy(row) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_token_id, padding_side=side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side=side),
    }


def read_image(image: MediaFile, row: EncodedRow) -> Image.Image:
    if isinstance(row, PreparedRow):
        return row.pictures[image.digest]
    with _located(row):
        return load_picture(image)


def read_pixels(image: MediaFile, row: EncodedRow, encoder: RowEncoder, dtype: torch.dtype) -> Pixels:
    """The processor's tensors for one image or one clip."""
    if isinstance(row, PreparedRow) and image.digest in row.pixels:
        return row.pixels[image.digest]
    if isinstance(image, VideoFile):
        assert encoder.video_tokens is not None
        with _located(row):
            return encoder.video_tokens.pixels(image, load_frames(image), dtype)
    assert encoder.image_tokens is not None
    return encoder.image_tokens.pixels(read_image(image, row), dtype, is_among_others(image))


@contextmanager
def _located(row: EncodedRow) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{row.location}: {error}") from error

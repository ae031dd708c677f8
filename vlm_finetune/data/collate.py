"""Pads encoded rows and adds their pixels in the run's dtype. This is our `collate_fn` for the stock forward pass.

The loss mask is made earlier, by `RowEncoder`. The fast path has its own collator in `engine/tree/collate.py`, and a
user's `data.collate_fn` is run by `custom_collate.py`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_finetune.data.augment import frames_of, picture_of
from vlm_finetune.data.batch import Labels, MicroBatch
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.image_tokens import cast_pixels, is_among_others, processor_marker_ids
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import BadRow, MediaFile, Row, Turn, VideoFile
from vlm_finetune.models.families.base import Features, Pixels, joined
from vlm_finetune.models.families.video import padded_tiles
from vlm_finetune.models.image_processing import with_longest_edge
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import RunError, UserError, first_line

Side = Literal["left", "right"]
_TOKEN_TYPES = "mm_token_type_ids"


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


@dataclass(frozen=True)
class PreparedRow(EncodedRow):
    """Represents a row whose images were loaded in advance, so that collating it opens no file.

    The server prepares its requests outside the model's thread. The dictionaries are keyed by an image's digest.
    """

    pictures: dict[str, Image.Image] = field(default_factory=dict)
    pixels: dict[str, Pixels] = field(default_factory=dict)
    features: dict[str, Features] = field(default_factory=dict)
    """The server's store still finds these features for as long as the row refers to them."""
    batch: MicroBatch | None = None
    """The finished stock batch of this row alone. Such a row cannot share a batch."""


def needs_own_batch(row: EncodedRow) -> bool:
    """Return whether the row was collated in advance, and so cannot be batched with others."""
    return isinstance(row, PreparedRow) and row.batch is not None


@dataclass
class StockCollator:
    """Makes the padded batch that the model's processor would make, with `input_ids` of shape (rows, length)."""

    encoder: RowEncoder
    dtype: torch.dtype
    padding_side: Side = "right"

    def __call__(self, rows: list[EncodedRow]) -> MicroBatch:
        spec = self.encoder.spec
        if len(rows) == 1 and isinstance(rows[0], PreparedRow) and rows[0].batch is not None:
            return rows[0].batch
        if spec.is_seq2seq:
            return self._seq2seq_batch(rows)
        inputs = padded_inputs(rows, self.encoder, self.padding_side)
        if any(isinstance(image, VideoFile) for row in rows for image in row.images):
            inputs |= self._video_inputs(rows, inputs["input_ids"])
        elif spec.family.has_prefix:  # its processor takes no rendered chat, and no row without an image
            pixels = [read_pixels(image, row, self.encoder, self.dtype) for row in rows for image in row.images]
            inputs |= joined(pixels) if pixels else {}
        elif len(self._longest_edges(rows)) > 1:  # one call of the processor has one size for all its images
            inputs |= padded_tiles(self._pixels(rows))
        elif any(row.images for row in rows):
            inputs = self._processor_inputs(rows, inputs)
        elif not spec.has_builtin_family and _TOKEN_TYPES in spec.processor.model_input_names:
            inputs[_TOKEN_TYPES] = torch.zeros_like(inputs["input_ids"])  # some models refuse to train without them
        return MicroBatch(rows, inputs, Labels.of_padded(rows, inputs["input_ids"].shape[1]))

    def _longest_edges(self, rows: list[EncodedRow]) -> set[int | None]:
        """Return the values of the processor's `longest_edge` that the rows' images need."""
        tokens = self.encoder.image_tokens
        if tokens is None:
            return set()
        sizes = (tokens.fitted_size(image.width, image.height) for row in rows for image in row.images)
        return set(map(tokens.fitting.longest_edge, sizes))

    def _pixels(self, rows: list[EncodedRow]) -> list[list[Pixels]]:
        """Return the tensors of each row's images and videos, each of which goes through the processor alone."""
        return [[read_pixels(image, row, self.encoder, self.dtype) for image in row.images] for row in rows]

    def _seq2seq_batch(self, rows: list[EncodedRow]) -> MicroBatch:
        """Pad the encoder's and the decoder's tokens separately.

        The encoder's are padded on the right even for generation, because its positions may be absolute.
        """
        pad = self.encoder.spec.tokenizer.pad_token_id
        inputs = pad_rows([row.input_ids[: row.source_length] for row in rows], pad, "right")
        decoder = pad_rows([row.input_ids[row.source_length :] for row in rows], pad, "right")
        width = decoder["input_ids"].shape[1]
        if width:
            inputs |= {f"decoder_{name}": value for name, value in decoder.items()}
        return MicroBatch(rows, inputs, Labels.of_padded(rows, width))

    def _video_inputs(self, rows: list[EncodedRow], input_ids: Tensor) -> dict[str, Tensor]:
        """Return the pixel inputs of a batch that has videos. Each image and video goes through the processor alone.

        In one call, the processor would share one pixel budget among all videos. SmolVLM2's would also drop the images.
        """
        assert self.encoder.video_tokens is not None
        in_video = torch.zeros_like(input_ids, dtype=torch.bool)
        for row_mask, row in zip(in_video, rows, strict=True):
            padding = len(row_mask) - len(row) if self.padding_side == "left" else 0
            for image, (start, stop) in zip(row.images, row.image_spans, strict=True):
                row_mask[padding + start : padding + stop] = isinstance(image, VideoFile)
        pixels = self._pixels(rows)
        return self.encoder.video_tokens.format.stock_inputs(self.encoder.spec.processor, input_ids, in_video, pixels)

    def _processor_inputs(self, rows: list[EncodedRow], padded: dict[str, Tensor]) -> dict[str, Tensor]:
        """Call the processor on the whole batch. Raise unless its tokens are the ones that the labels were made for."""
        assert self.encoder.image_tokens is not None
        fitted = self.encoder.image_tokens.fitted
        (edge,) = self._longest_edges(rows)
        processed = with_longest_edge(self.encoder.spec.processor, edge)(
            text=[row.text for row in rows],
            images=[[fitted(read_image(image, row)) for image in row.images] for row in rows],
            add_special_tokens=self.encoder.adds_special_tokens(next(row.text for row in rows if row.images)),
            padding=True,
            padding_side=self.padding_side,
            return_tensors="pt",
        )

        # The processor's per-token tensors follow a row's text. A truncated row is shorter than that, and a row with a
        # generated answer is longer. `columns[r, i]` is the processor's column that stands for token i of row r.
        text_shape, width = processed["input_ids"].shape, padded["input_ids"].shape[1]
        columns = torch.arange(width).expand(len(rows), width)
        is_from_text = padded["attention_mask"].bool()
        if any(row.drawn for row in rows):  # generated tokens are plain text, like the last token of their prompt
            prompt_ends = torch.tensor([len(row) - row.drawn - 1 for row in rows])[:, None]
            columns, is_from_text = columns.minimum(prompt_ends), columns <= prompt_ends
        selection = torch.arange(len(rows))[:, None], columns.clamp(max=text_shape[1] - 1)
        per_token = {name for name, value in processed.items() if value.shape[:2] == text_shape and "pixel" not in name}
        inputs = {name: value[selection] if name in per_token else value for name, value in processed.items()}

        is_too_short = text_shape[1] <= columns.max()
        if is_too_short or not torch.equal(inputs["input_ids"][is_from_text], padded["input_ids"][is_from_text]):
            where = ", ".join(row.location for row in rows)
            raise RunError(f"The processor's tokens differ from those that the labels were made for, in: {where}.")
        return cast_pixels(inputs | padded, self.dtype)


def padded_inputs(rows: Sequence[EncodedRow], encoder: RowEncoder, side: Side) -> dict[str, Tensor]:
    """Return the text inputs of a padded batch, each of shape (rows, length)."""
    inputs = pad_rows([row.input_ids for row in rows], encoder.spec.tokenizer.pad_token_id, side)
    if encoder.spec.family.has_prefix:
        types = [(torch.arange(len(row)) >= row.prefix_length).long() for row in rows]
        inputs["token_type_ids"] = pad_sequence(types, batch_first=True, padding_value=1, padding_side=side)
    return inputs


def pad_rows(rows: Sequence[NDArray[np.int64]], pad_token_id: int, side: Side) -> dict[str, Tensor]:
    """Pad lists of token ids to one length. Return `input_ids` and `attention_mask`, each of shape (rows, length)."""
    ids = [torch.from_numpy(row) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_token_id, padding_side=side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side=side),
    }


def read_image(image: MediaFile, row: EncodedRow) -> Image.Image:
    """Return one of the row's images as a PIL image."""
    if isinstance(row, PreparedRow):
        return row.pictures[image.digest]
    with row_errors(row.location):
        return picture_of(image)


def read_pixels(image: MediaFile, row: EncodedRow, encoder: RowEncoder, dtype: torch.dtype) -> Pixels:
    """Return the processor's tensors for one of the row's images or videos."""
    if isinstance(row, PreparedRow) and image.digest in row.pixels:
        return row.pixels[image.digest]
    if isinstance(image, VideoFile):
        assert encoder.video_tokens is not None
        with row_errors(row.location):
            return encoder.video_tokens.pixels(image, frames_of(image), dtype)
    assert encoder.image_tokens is not None
    return encoder.image_tokens.pixels(read_image(image, row), dtype, is_among_others(image))


@contextmanager
def row_errors(location: str) -> Iterator[None]:
    """Turn a `BadRow` in the block into a `UserError` that names the row's location."""
    try:
        yield
    except BadRow as error:
        raise UserError(f"{location}: {error}") from error


def tried_encoder(spec: ModelSpec, train_on: Literal["answers", "all"], is_plain: bool) -> RowEncoder:
    """Return the model's encoder, after a trial on a made-up row. Raise a `UserError` if the processor fails it.

    This refuses a processor that breaks transformers' conventions before any row or weight is read. The fast path's
    start-up comparison puts its image before the text. A plain run makes none, so either order is enough for it.
    """
    if spec.has_builtin_family or not spec.reads_images:
        return RowEncoder(spec, train_on)
    if is_plain:
        with suppress(UserError):
            return _try_encoder(spec, train_on, image_last=True)
    return _try_encoder(spec, train_on, image_last=False)


def _try_encoder(spec: ModelSpec, train_on: Literal["answers", "all"], image_last: bool) -> RowEncoder:
    with TemporaryDirectory() as folder:
        path = Path(folder, "white.png")
        Image.new("RGB", (336, 112), "white").save(path)
        image, question = inspect_image(path), "What is it?"
        user_turn = Turn.of("user", question, image) if image_last else Turn.of("user", image, question)
        row = Row("a made-up row", (user_turn, Turn.of("assistant", "Nothing.")))
        try:
            encoder = RowEncoder(spec, train_on)
            StockCollator(encoder, torch.float32)([encoder.encode(row)])
        except UserError:
            raise
        except Exception as error:  # each such processor fails in a way of its own
            raise UserError(
                f"The model {spec.name} is a {spec.config.model_type}, whose processor does not simply put an image's "
                f"tokens where its chat template shows the image ({type(error).__name__}: {first_line(error)})\n"
                "Choose another --model, or another --chat-template."
            ) from error
    return encoder

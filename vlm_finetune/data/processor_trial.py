"""Refuses a model whose processor breaks the conventions that rows are encoded by, before any row or weight is read."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from PIL import Image

from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError, first_line


def tried_encoder(spec: ModelSpec, train_on: Literal["answers", "all"], is_plain: bool) -> RowEncoder:
    """The start-up comparison puts its image first. A plain run has none, so its rows may all put theirs last."""
    if is_plain:
        with suppress(UserError):
            return _tried(spec, train_on, image_last=True)
    return _tried(spec, train_on, image_last=False)


def _tried(spec: ModelSpec, train_on: Literal["answers", "all"], image_last: bool) -> RowEncoder:
    if spec.has_own_family or not spec.reads_images:
        return RowEncoder(spec, train_on)
    with TemporaryDirectory() as folder:
        Image.new("RGB", (336, 112), "white").save(path := Path(folder, "white.png"))
        image, question = inspect_image(path), "What is it?"
        asking = Turn.of("user", question, image) if image_last else Turn.of("user", image, question)
        turns = asking, Turn.of("assistant", "Nothing.")
        try:
            encoder = RowEncoder(spec, train_on)
            StockCollator(encoder, torch.float32)([encoder.encode(Row("a made-up row", turns))])
        except UserError:
            raise
        except Exception as error:  # each such processor fails in a way of its own
            raise UserError(
                f"The model {spec.name} is a {spec.config.model_type}, whose processor does not simply put an image's "
                f"tokens where its chat template shows the image ({type(error).__name__}: {first_line(error)})\n"
                "Choose another --model, or another --chat-template."
            ) from error
    return encoder

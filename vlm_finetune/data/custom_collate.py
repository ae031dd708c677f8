"""Runs the user's `data.collate_fn`, which takes the place of our encoding, masking and collating.

The function gets a list of raw records, and returns the model's inputs with `labels`, as for transformers' Trainer.
The scan calls it once on each record alone. That finds bad rows before any weight is loaded, and gives the lengths by
which steps are divided into forward passes. Each step then calls it again, once for each pass.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.data.augment import frames_of, picture_of, seeded
from vlm_finetune.data.batch import Labels, MicroBatch
from vlm_finetune.data.collate import row_errors
from vlm_finetune.data.encoding.chat_format import Span, dated_processor
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.image_tokens import cast_pixels
from vlm_finetune.data.index.raw_records import raw_example
from vlm_finetune.data.row import BadRow, MediaFile, Row, VideoFile
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.user_code import UserFunction

IGNORE_INDEX = -100
"""The label of a token that carries no loss, as in transformers."""


def collate_fn_conflicts(settings: Settings) -> Iterator[str]:
    """Yield a message for each setting that cannot work together with `data.collate_fn`."""
    if settings.data.collate_fn is None:
        return
    if not settings.objective.needs.is_supervised:
        yield (
            f"--objective {settings.objective.name} builds its own batches, so it cannot use data.collate_fn. "
            "To change the records or the images, use --transform or --augment."
        )
    if settings.data.truncate:
        yield "--truncate cannot cut the output of data.collate_fn. Drop it, and truncate in your function."
    if settings.data.train_on != "answers":
        yield "With data.collate_fn, its labels decide which tokens carry loss. Drop --train-on."
    if settings.evaluation.monitor != "loss" or settings.evaluation.scores:
        yield (
            "Validation cannot generate answers with data.collate_fn, since only that function knows the prompts. "
            "Drop --monitor and evaluation.scores, and the validation loss is used."
        )


class CollateFnEncoder(RowEncoder):
    """Gets the tokens and labels of a raw record from the user's `collate_fn`."""

    def __init__(self, spec: ModelSpec, collate_fn: Callable[..., Any]) -> None:
        super().__init__(spec)
        self._function = UserFunction(collate_fn, "data.collate_fn")
        # It is a copy, because such functions often change the processor, for example its padding side.
        self._processor = copy.deepcopy(dated_processor(spec))

    def encode(self, row: Row) -> EncodedRow:
        """Return the tokens and the loss mask that the user's function gives for this row alone."""
        if row.record is None:  # a row of our own, such as a filler
            return super().encode(row)
        encoded = self._batch([row], [self._example(row)], seed=0).rows[0]
        if not encoded.supervised.any():
            raise BadRow("data.collate_fn sets all its labels to -100, so there is nothing to learn from it.")
        return encoded

    def collate(self, rows: list[Row], dtype: torch.dtype, seed: int) -> MicroBatch:
        """Return the user's batch of these rows, with its pixels in the run's dtype."""
        examples = []
        for row in rows:
            with row_errors(row.location):
                examples.append(self._example(row))
        batch = self._batch(rows, examples, seed)
        tensors = {name: value for name, value in batch.inputs.items() if isinstance(value, Tensor)}
        return replace(batch, inputs=batch.inputs | cast_pixels(tensors, dtype))

    def _example(self, row: Row) -> dict[str, Any]:
        def load(file: MediaFile) -> Any:
            if isinstance(file, VideoFile):
                return [frame.copy() for frame in frames_of(file)]
            return picture_of(self.image_tokens.at_budget(file) if self.image_tokens else file)

        return raw_example(row, load)

    def _batch(self, rows: list[Row], examples: list[dict[str, Any]], seed: int) -> MicroBatch:
        """Call the user's function, and turn its `labels` into the positions and the targets that carry loss."""
        try:
            with seeded(seed):
                inputs = _checked_output(self._call(examples), len(rows), self.spec.is_seq2seq)
            labels = inputs.pop("labels")
            if "loss_mask" in inputs:  # NeMo's functions may return one beside the labels
                labels = labels.masked_fill(inputs.pop("loss_mask") == 0, IGNORE_INDEX)
            if self.spec.is_seq2seq:
                inputs.setdefault("decoder_input_ids", self._decoder_input_ids(labels))
            targets = labels if self.spec.is_seq2seq else _next_token_labels(inputs["input_ids"], labels)
        except UserError as error:
            raise UserError(f"{error}\nIt was given: {', '.join(row.location for row in rows)}.") from error
        has_loss = targets != IGNORE_INDEX
        positions = has_loss.flatten().nonzero().squeeze(1)
        sparse = Labels(positions, targets[has_loss].long(), torch.arange(len(positions)), has_loss.sum(1).tolist())
        encoded = [self._encoded_row(row, inputs, targets, number) for number, row in enumerate(rows)]
        return MicroBatch(encoded, inputs, sparse)

    def _call(self, examples: list[dict[str, Any]]) -> Any:
        """Call the function, and give it the processor if it has a parameter for one that the user has not filled."""
        parameters = inspect.signature(self._function.function).parameters
        named = parameters.get("processor")
        if named and named.default in (named.empty, None) and named.kind != named.POSITIONAL_ONLY:
            return self._function(examples, processor=self._processor)
        required = [
            parameter
            for parameter in parameters.values()
            if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        return self._function(examples, self._processor) if len(required) > 1 else self._function(examples)

    def _decoder_input_ids(self, labels: Tensor) -> Tensor:
        """Return a seq2seq decoder's input, shape (rows, length): the start token, then all labels but the last."""
        shifted = labels.masked_fill(labels == IGNORE_INDEX, self.spec.tokenizer.pad_token_id).roll(1, dims=1)
        shifted[:, 0] = self.answer_start[0]
        return shifted

    def _encoded_row(self, row: Row, inputs: dict[str, Any], targets: Tensor, number: int) -> EncodedRow:
        """Describe one row of the batch without its padding, for the index, for `check` and for an objective."""
        ids, row_targets = inputs["input_ids"][number].long().numpy(), targets[number].long().numpy()
        is_real = inputs["attention_mask"][number].bool().numpy()
        has_loss = row_targets != IGNORE_INDEX
        if self.spec.is_seq2seq:
            source = ids[is_real]
            ids = np.concatenate([source, self.answer_start, row_targets[has_loss]])
            return EncodedRow(row.location, "", ids, np.arange(len(ids)) > len(source), (), (), len(source))
        ids, supervised = ids[is_real], np.roll(has_loss, 1)[is_real]
        spans = self._image_spans(ids, len(row.images))
        images = tuple(map(self.image_tokens.at_budget, row.images)) if spans and self.image_tokens else ()
        return EncodedRow(row.location, "", ids, supervised, images, spans)

    def _image_spans(self, ids: NDArray[np.int64], count: int) -> tuple[Span, ...]:
        """Estimate where each of `count` images lies in `ids`. The spans are only shown, and never affect the loss."""
        if self.image_tokens is None or not count:
            return ()
        positions = np.flatnonzero(ids == self.spec.image_token_id)
        if len(positions) < count:  # videos may have a token of their own
            positions = np.flatnonzero(np.isin(ids, list(self.image_tokens.marker_ids)))
        if len(positions) < count:
            return ()
        gaps = np.diff(positions)
        widest_gaps = np.sort(np.argsort(-gaps, kind="stable")[: count - 1])
        are_apart = bool((gaps[widest_gaps] > 1).all())
        pieces = np.split(positions, widest_gaps + 1) if are_apart else np.array_split(positions, count)
        return tuple((int(piece[0]), int(piece[-1]) + 1) for piece in pieces)


def _checked_output(output: Any, row_count: int, is_seq2seq: bool) -> dict[str, Any]:
    """Return what the user's function returned as a dict with an attention mask. Raise if it is not a batch."""
    if not isinstance(output, Mapping):
        raise UserError(f"data.collate_fn must return a dict of tensors, and returned a {type(output).__name__}.")
    inputs = {name: value for name, value in output.items() if value is not None}
    for name in ("input_ids", "labels"):
        value = inputs.get(name)
        if not isinstance(value, Tensor) or value.ndim != 2 or len(value) != row_count:
            raise UserError(
                f"data.collate_fn must return `{name}` as a tensor with one row for each record, but {_found(value)}. "
                'Call the processor with padding=True and return_tensors="pt", and set batch["labels"].'
            )
    if not is_seq2seq and inputs["labels"].shape != inputs["input_ids"].shape:
        shapes = [tuple(inputs[name].shape) for name in ("labels", "input_ids")]
        raise UserError(f"data.collate_fn returned `labels` of shape {shapes[0]} for `input_ids` of shape {shapes[1]}.")
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    return inputs


def _found(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"its shape is {tuple(value.shape)}"
    return "it is missing" if value is None else f"it is a {type(value).__name__}"


def _next_token_labels(input_ids: Tensor, labels: Tensor) -> Tensor:
    """Return the token that each position must predict, or -100. All three tensors have the shape (rows, length).

    transformers takes labels that line up with `input_ids`, and shifts them by one. NeMo's examples shift them in
    the `collate_fn`. Such labels are recognised and kept, since a second shift would train on the wrong tokens.
    """
    has_label = labels != IGNORE_INDEX
    line_up = torch.equal(labels[has_label], input_ids[has_label])
    are_shifted = not has_label[:, -1].any() and torch.equal(labels[has_label], input_ids.roll(-1, 1)[has_label])
    if are_shifted and not line_up:
        return labels
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)

"""Defines the `Answerer` for a model in this process, and the post-processing of the text that the model writes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from uuid import uuid4

from torch import Tensor

from vlm_finetune.data.boxes import Frame
from vlm_finetune.data.encoding.box_answers import list_in_pixels, sentence_in_pixels
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.tool_calls import with_calls
from vlm_finetune.data.row import BadRow, Generation, Row, uses_tools
from vlm_finetune.engine.generation.answerer import OnToken
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.engine.network import Network


@dataclass(frozen=True)
class Postprocessor:
    """Turns a model's raw text into the final answer: it parses tool calls, and can convert boxes to pixels.

    `Postprocessor(encoder)` is for answers that are scored. The metrics read boxes as the model writes them.
    """

    encoder: RowEncoder
    boxes: dict[str, Any] | None = None
    """What the run recorded about the boxes in its training rows. If given, boxes are converted to pixels."""
    keeps_schema_answers: bool = False
    """If True, an answer that follows a JSON schema is not changed, so that it still fits the user's schema."""

    def check(self, row: Row) -> None:
        """Raise `BadRow` if the boxes in an answer to this row could not be converted to pixels."""
        if self.boxes and row.images:
            self._frame(row, self.boxes)

    def rewrites(self, row: Row, sampling: Sampling) -> bool:
        """Return True if `apply` may change the answer to this row. The server cannot stream such an answer."""
        if sampling.choices or (self.keeps_schema_answers and sampling.schema is not None):
            return False
        return uses_tools(row.turns) or bool(self.boxes and row.images)

    def apply(self, row: Row, sampling: Sampling, generation: Generation) -> Generation:
        """Return the answer with its tool calls parsed, and its boxes in the pixels of their image."""
        if not self.rewrites(row, sampling):
            return generation
        generation = with_calls(self.encoder.chat, row, generation)
        if self.boxes and row.images:
            return replace(generation, text=self._boxes_in_pixels(generation.text, row, self.boxes))
        return generation

    def _frame(self, row: Row, boxes: dict[str, Any]) -> Frame:
        """Return the coordinate frame of the images on which the run has learnt to place boxes."""
        images = [row.images[position] for position in boxes.get("images", ()) if position < len(row.images)]
        frame, *others = set(map(self.encoder.boxes.frame, images or row.images[:1]))
        if others:
            raise BadRow(
                "its images differ in size, and an answer does not say which of them a box lies on. "
                "Give them the same size."
            )
        return frame

    def _boxes_in_pixels(self, text: str, row: Row, boxes: dict[str, Any]) -> str:
        """Convert the boxes in an answer from the model's coordinates to pixels, and leave other numbers alone."""
        box_format = self.encoder.boxes
        frame = self._frame(row, boxes)
        if row.question == boxes["prompt"]:
            return list_in_pixels(text, frame)
        # A model that also learnt other answers may write numbers that are no box, such as those on a receipt.
        only_learnt_boxes = boxes.get("in_every_answer", False)
        is_list = "list" in boxes["forms"] and box_format.is_list(text)
        if "box" not in boxes["forms"]:
            return list_in_pixels(text, frame) if only_learnt_boxes or is_list else text
        is_trained_form = partial(box_format.is_trained_form, lengths=boxes.get("numbers", [2, 4]), in_list=is_list)
        return sentence_in_pixels(text, frame, None if only_learnt_boxes else is_trained_form)


class NetworkAnswerer:
    """Answers and scores rows with a network that is already loaded.

    Args:
        network: The model and its encoder.
        batch_size: The most answers that are generated at the same time.
        postprocessor: Turns the raw text into the final answer. None keeps the raw text.
        in_lockstep: Whether the weights are sharded, so that all ranks must answer at the same time.
        without_adapter: Switch the adapter off while answering, which gives the base model's answers.
        reuses_features: Keep the image features that the previous answerer computed for the same batch.
    """

    def __init__(
        self,
        network: Network,
        batch_size: int,
        postprocessor: Postprocessor | None,
        *,
        in_lockstep: bool = False,
        without_adapter: bool = False,
        reuses_features: bool = False,
    ) -> None:
        self.network = network
        self.images_to_store: Collection[str] | None = None
        """The digests of the images whose features go to the feature store. None stands for every image."""
        self._generator = Generator(network, in_lockstep, batch_size)
        self._postprocessor = postprocessor
        self._without_adapter = without_adapter
        self._reuses_features = reuses_features

    def answer(self, rows: Sequence[Row], sampling: Sampling, on_token: OnToken | None = None) -> list[Generation]:
        """Return one answer for each row, in order."""
        with self._new_batch(on_token):
            answers = self._generator.generate(rows, sampling)
        return self._postprocess(rows, sampling, answers)

    def answer_and_score(
        self, rows: Sequence[Row], sampling: Sampling, references: Sequence[EncodedRow], on_token: OnToken | None = None
    ) -> tuple[list[Generation], list[Tensor]]:
        """Return the answers, and for each reference the [labels, 2] tensor that `ScoringAnswerer` describes."""
        with self._new_batch(on_token):
            answers, log_probs = self._generator.generate_and_score(rows, sampling, references)
        return self._postprocess(rows, sampling, answers), log_probs

    def identity(self) -> dict[str, Any]:
        """Return an identity that equals no other, because weights in memory may have been trained in the meantime."""
        return {"weights": uuid4().hex}

    @contextmanager
    def _new_batch(self, on_token: OnToken | None) -> Iterator[None]:
        """Free the image features of the previous batch, and switch the adapter off for the block if that is wanted."""
        if not self._reuses_features:
            self.network.images.begin_step(self.images_to_store)
        self._generator.on_token = on_token
        with self.network.model.disable_adapter() if self._without_adapter else nullcontext():
            yield

    def _postprocess(self, rows: Sequence[Row], sampling: Sampling, answers: list[Generation]) -> list[Generation]:
        if self._postprocessor is None:
            return answers
        return [self._postprocessor.apply(row, sampling, answer) for row, answer in zip(rows, answers, strict=True)]

"""Defines `RowEncoder`, which turns a row into tokens and a loss mask. Training, `check` and prediction all use it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.encoding.box_format import BoxFormat
from vlm_finetune.data.encoding.chat_format import Span
from vlm_finetune.data.encoding.image_tokens import ImageTokens, is_among_others
from vlm_finetune.data.encoding.prefix_chat import PrefixChatFormat
from vlm_finetune.data.encoding.seq2seq import Seq2SeqFormat
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.encoding.video_tokens import VideoTokens
from vlm_finetune.data.row import BadRow, MediaFile, Part, Row, VideoFile, uses_tools
from vlm_finetune.models.spec import ModelSpec


@dataclass(frozen=True)
class EncodedRow:
    """Represents one row as tokens, without padding and without pixels."""

    location: str
    text: str
    """The text that the chat template rendered, with one placeholder for each image."""
    input_ids: NDArray[np.int64]
    """Shape: (length,)."""
    supervised: NDArray[np.bool_]
    """The loss mask: True for each token that the model is taught to write. Shape: (length,)."""
    images: tuple[MediaFile, ...]
    """The row's images. A video counts as one, except for a model with no video processor, where each frame does."""
    image_spans: tuple[Span, ...]
    """The start and the end of each image's tokens, markers included."""
    source_length: int = 0
    """For a seq2seq model, how many tokens the encoder reads. The rest are the decoder's, from its start token on."""
    is_document: bool = False
    drawn: int = 0
    """How many of the last tokens were generated, and so are not in `text`."""
    prefix_length: int = 0
    """How many of the first tokens attend to each other in both directions, as in PaliGemma."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def labels(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the positions whose output carries loss, and the token that each must predict.

        This is the only place where our own labels are shifted by one.
        """
        positions = np.flatnonzero(self.supervised[1:])
        return positions, self.input_ids[positions + 1]

    def head(self, length: int) -> "EncodedRow":
        """Return the row cut to its first `length` tokens. The cut must not fall inside an image."""
        # A seq2seq document loses its start and its end equally, so that the decoder still continues the encoder.
        start = min(self.source_length - length // 2, len(self) - length) if self.is_document else 0
        start = max(start, 0)
        tokens, kept = slice(start, start + length), sum(end <= length for _, end in self.image_spans)
        return replace(
            self,
            input_ids=self.input_ids[tokens],
            supervised=self.supervised[tokens],
            images=self.images[:kept],
            image_spans=self.image_spans[:kept],
            source_length=min(self.source_length - start, length),
            prefix_length=min(self.prefix_length, length),
        )


class RowEncoder:
    """Applies the chat template to a row, tokenizes it, and marks the tokens that carry loss.

    It has no weights and can be pickled. It reads no image, because an image's size is enough to count its tokens.
    """

    def __init__(self, spec: ModelSpec, train_on: Literal["answers", "all"] = "answers") -> None:
        self.spec, self.train_on = spec, train_on
        self.trained_to_reason: bool | None = None
        """Whether a prompt opens the model's reasoning. If this is None, each row's own answer decides."""
        self.chat = (PrefixChatFormat if spec.family.has_prefix else ToolChatFormat)(spec)
        self.image_tokens = ImageTokens(spec, self.chat) if spec.reads_images else None
        self.boxes = BoxFormat(spec, self.image_tokens)
        video = spec.family.video if hasattr(spec.processor, "video_processor") else None
        self.video_tokens = VideoTokens(spec, video, self.image_tokens) if video and self.image_tokens else None
        self.meets_clips = False
        """Whether any encoded or scanned row has had a video. The start-up comparison then includes one too."""
        self._seq2seq = Seq2SeqFormat(spec, self.chat) if spec.is_seq2seq else None

    def encode(self, row: Row) -> EncodedRow:
        """Return the tokens of a whole row, with loss on its trained answers. Raise `BadRow` if it cannot be used."""
        row = self.as_shown(row)
        self._check(row)
        if self._seq2seq:
            source, target = self._seq2seq.source_and_target(row.turns)
            return self._seq2seq_row(row, source, self._seq2seq.decoder_ids(target))
        rendered = self.chat.render(row.turns)
        # In a prefix that attends in both directions, each token sees the next one, so it cannot be trained.
        trains_prompt = self.train_on == "all" and not self.spec.family.has_prefix
        return self._tokenize(row, rendered.text, rendered.answers, trains_prompt)

    def encode_prompt(self, row: Row) -> EncodedRow:
        """Return the tokens of a row up to where its final answer begins. The row need not have an answer."""
        row = self.as_shown(self.boxes.written(row))
        self._check(row)
        if self._seq2seq:
            return self._seq2seq_row(row, self._seq2seq.source(row.prompt), [])
        for turn in row.prompt:
            if turn.role != "document":
                self.chat.check_turn(replace(turn, trained=False))
        return self._tokenize(row, self.chat.render_prompt(row.prompt, self.reasons_in(row)), (), trains_prompt=False)

    @property
    def answer_start(self) -> list[int]:
        """Return the tokens between a prompt and the first generated token: a seq2seq decoder's start token."""
        return [self._seq2seq.start] if self._seq2seq else []

    def as_shown(self, row: Row) -> Row:
        """Return the row as the model gets it. A model with no video processor gets each video's frames as images."""
        if not any(isinstance(image, VideoFile) for image in row.images):
            return row
        self.meets_clips = True

        def shown(part: Part) -> Iterable[Part]:
            return part.as_images() if isinstance(part, VideoFile) and not self.video_tokens else [part]

        turns = (replace(turn, parts=tuple(chain.from_iterable(map(shown, turn.parts)))) for turn in row.turns)
        return replace(row, turns=tuple(turns))

    def reasons_in(self, row: Row) -> bool:
        """Return whether the prompt of this row should open the model's reasoning."""
        return row.has_reasoning if self.trained_to_reason is None else self.trained_to_reason

    def adds_special_tokens(self, text: str) -> bool:
        """Return whether the tokenizer should add its BOS token to this text. It must never add a second one."""
        bos = self.spec.tokenizer.bos_token
        return not (self.spec.family.has_prefix or (bos and text.startswith(bos)))

    def _check(self, row: Row) -> None:
        """Raise `BadRow` if the row has tools or images where this model cannot take them."""
        if self._seq2seq and uses_tools(row.turns):
            raise BadRow(f"it has tools, calls or results, and {self.spec.name} has no place for them.")
        if any(turn.media for turn in row.turns if turn.role == "assistant"):
            raise BadRow("an answer contains an image. Move it to a user turn.")
        if self.image_tokens:
            for turn in row.turns:
                self.image_tokens.refuse_typed_markers(turn.text + "".join(call.arguments for call in turn.calls))
        elif row.images:
            raise BadRow(f"it has an image or a video, and {self.spec.name} reads only text. Choose a vision --model.")

    def _seq2seq_row(self, row: Row, source: str, decoder_ids: list[int]) -> EncodedRow:
        """Return a seq2seq row: the tokens of the encoder's text, then the decoder's tokens, which carry the loss."""
        tokens = self.spec.tokenizer(source, add_special_tokens=self.adds_special_tokens(source), verbose=False)
        source_ids = list(tokens["input_ids"])
        input_ids = np.array(source_ids + decoder_ids, dtype=np.int64)
        supervised = np.arange(len(input_ids)) > len(source_ids)
        is_document = row.turns[0].role == "document"
        return EncodedRow(row.location, source, input_ids, supervised, (), (), len(source_ids), is_document)

    def _tokenize(self, row: Row, text: str, answers: tuple[Span, ...], trains_prompt: bool) -> EncodedRow:
        """Expand the images in a rendered chat, tokenize it, and mask it. `answers` are spans of characters."""
        if self.image_tokens:
            row = self.image_tokens.in_row(row)
        is_document = row.turns[0].role == "document"
        expanded, answers, images = self._expand_images(row, text, answers)
        # A tokenizer's `apply_chat_template` adds no special tokens to its template's text, though a processor's does.
        specials = self.adds_special_tokens(text) and (self.spec.reads_images or is_document)
        tokens = self.spec.tokenizer(expanded, add_special_tokens=specials, return_offsets_mapping=True, verbose=False)
        input_ids = np.array(tokens["input_ids"], dtype=np.int64)
        offsets = np.array(tokens["offset_mapping"]).reshape(-1, 2)

        supervised = self.loss_mask(input_ids, offsets, answers, images, trains_prompt)
        in_images = (np.flatnonzero(_overlapping(offsets, span)) for span in images)
        image_spans = tuple((int(positions[0]), int(positions[-1]) + 1) for positions in in_images)
        encoded = EncodedRow(row.location, text, input_ids, supervised, row.images, image_spans)
        if not self.spec.family.has_prefix:
            return encoded
        before_answer = int(supervised.argmax()) if answers else len(input_ids)
        return replace(encoded, prefix_length=1 if is_document else before_answer)

    def loss_mask(
        self,
        input_ids: NDArray[np.int64],
        offsets: NDArray[np.int64],
        answers: Sequence[Span],
        images: Sequence[Span],
        trains_prompt: bool,
    ) -> NDArray[np.bool_]:
        """Return True for each token that carries loss, shape (length,). False is the label -100 of transformers.

        Args:
            input_ids: The row's tokens, shape (length,).
            offsets: The start and the end of each token in the text, shape (length, 2).
            answers: The characters of each trained answer, with its end-of-turn token.
            images: The characters that each image expands to.
            trains_prompt: True for --train-on all.
        """
        mask = np.full(len(input_ids), trains_prompt)
        for span in answers:
            mask |= _overlapping(offsets, span)
        for span in images:
            mask &= ~_overlapping(offsets, span)
        if self.image_tokens:  # `skipped_token_ids` gives a user's collate_fn the same image tokens and markers
            mask &= ~np.isin(input_ids, list(self.image_tokens.marker_ids))
        mask[:1] = False  # no token comes before the first one to predict it from
        return mask

    def _expand_images(
        self, row: Row, text: str, answers: tuple[Span, ...]
    ) -> tuple[str, tuple[Span, ...], list[Span]]:
        """Replace each image's placeholder with its tokens. Return the text, and the answers' and images' spans."""
        if self.image_tokens is None:
            return text, answers, []
        placeholders = list(map(self._placeholder, row.images))
        any_placeholder = "|".join(map(re.escape, {self.image_tokens.placeholder, *placeholders}))
        expanded, *pieces = re.split(f"({any_placeholder})", text)
        shown, texts_after = pieces[::2], pieces[1::2]
        if shown != placeholders:
            what = "image(s)" if set(placeholders) <= {self.image_tokens.placeholder} else "image(s) or video(s)"
            order = " in another order" if len(shown) == len(placeholders) else ""
            raise BadRow(f"it has {len(row.images)} {what}, and the model's chat template shows {len(shown)}{order}.")
        images = []
        for image, placeholder, text_after in zip(row.images, placeholders, texts_after, strict=True):
            expansion, at = self.expansion(image), len(expanded)
            growth = len(expansion) - len(placeholder)
            answers = tuple((start + growth, end + growth) if start > at else (start, end) for start, end in answers)
            images.append((at, at + len(expansion)))
            expanded += expansion + text_after
        return expanded, answers, images

    def expansion(self, image: MediaFile) -> str:
        """Return the text of the tokens that stand for an image or a video."""
        if self.video_tokens and isinstance(image, VideoFile):
            return self.video_tokens.expansion(image)
        assert self.image_tokens is not None
        return self.image_tokens.expansion(image.width, image.height, is_among_others(image))

    def _placeholder(self, image: MediaFile) -> str:
        tokens = self.video_tokens if isinstance(image, VideoFile) else self.image_tokens
        assert tokens is not None
        return tokens.placeholder


def _overlapping(offsets: NDArray[np.int64], span: Span) -> NDArray[np.bool_]:
    """Return True for each token that has a character inside the span. `offsets` has the shape (length, 2)."""
    return (offsets[:, 1] > span[0]) & (offsets[:, 0] < span[1])

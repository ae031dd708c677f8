"""From a row to tokens and labels: the one path that training, checking and prediction share."""

import re
from collections.abc import Iterable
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
    location: str
    text: str
    """As the chat template renders it, with one placeholder for each image."""
    input_ids: NDArray[np.int64]
    supervised: NDArray[np.bool_]
    """True for each token that the model is taught to write."""
    images: tuple[MediaFile, ...]
    """A clip is one of them, or for a model with no video processor, each of its frames is."""
    image_spans: tuple[Span, ...]
    """The tokens that each image expands to, markers included."""
    source_length: int = 0
    """For a seq2seq model, the tokens that the encoder reads. The rest are the decoder's, from its start token."""
    is_document: bool = False
    drawn: int = 0
    """How many of its last tokens were generated, and are not in `text`."""
    prefix_length: int = 0
    """How many of its first tokens attend to each other both ways."""

    def __len__(self) -> int:
        return len(self.input_ids)

    def labels(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The positions whose output carries loss, and the token that each must predict.

        This is the only place where labels are shifted.
        """
        positions = np.flatnonzero(self.supervised[1:])
        return positions, self.input_ids[positions + 1]

    def head(self, length: int) -> "EncodedRow":
        """The first `length` tokens. The cut must not fall inside an image."""
        # The halves of a document give way equally, and the text that is left still runs on from one to the other.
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
    """Pickles, and holds no weights. It reads no image: sizes are enough to count tokens."""

    def __init__(self, spec: ModelSpec, train_on: Literal["answers", "all"] = "answers") -> None:
        self.spec, self.train_on = spec, train_on
        self.trained_to_reason: bool | None = None
        """Where that is unknown, a row's own answer says whether its prompt opens the reasoning."""
        self.chat = (PrefixChatFormat if spec.family.has_prefix else ToolChatFormat)(spec)
        self.image_tokens = ImageTokens(spec, self.chat) if spec.reads_images else None
        self.boxes = BoxFormat(spec, self.image_tokens)
        video = spec.family.video if hasattr(spec.processor, "video_processor") else None
        self.video_tokens = VideoTokens(spec, video, self.image_tokens) if video and self.image_tokens else None
        self.meets_clips = False
        """Whether any row that it has encoded or scanned has one. The start-up comparison then has one too."""
        self._seq2seq = Seq2SeqFormat(spec, self.chat) if spec.is_seq2seq else None

    def encode(self, row: Row) -> EncodedRow:
        self._check(row := self.as_shown(row))
        if self._seq2seq:
            source, target = self._seq2seq.source_and_target(row.turns)
            return self._join(row, source, self._seq2seq.decoder_ids(target))
        rendered = self.chat.render(row.turns)
        everything = self.train_on == "all" and not self.spec.family.has_prefix  # in a prefix, a token sees the next
        return self._tokenize(row, rendered.text, rendered.answers, everything)

    def encode_prompt(self, row: Row) -> EncodedRow:
        """The row up to where its closing answer begins, whether it has one or not."""
        self._check(row := self.as_shown(self.boxes.written(row)))
        if self._seq2seq:
            return self._join(row, self._seq2seq.source(row.prompt), [])
        for turn in row.prompt:
            if turn.role != "document":
                self.chat.check_turn(replace(turn, trained=False))
        return self._tokenize(row, self.chat.render_prompt(row.prompt, self.reasons_in(row)), (), everything=False)

    @property
    def answer_start(self) -> list[int]:
        """What stands between an encoded prompt and the first token that the model writes."""
        return [self._seq2seq.start] if self._seq2seq else []

    def as_shown(self, row: Row) -> Row:
        """For a model with no video processor, with each clip's frames in its place."""
        if not any(isinstance(image, VideoFile) for image in row.images):
            return row
        self.meets_clips = True

        def shown(part: Part) -> Iterable[Part]:
            return part.as_images() if isinstance(part, VideoFile) and not self.video_tokens else [part]

        turns = (replace(turn, parts=tuple(chain.from_iterable(map(shown, turn.parts)))) for turn in row.turns)
        return replace(row, turns=tuple(turns))

    def reasons_in(self, row: Row) -> bool:
        return row.has_reasoning if self.trained_to_reason is None else self.trained_to_reason

    def adds_special_tokens(self, text: str) -> bool:
        """The tokenizer adds its BOS unless the template wrote one, so there is never a second."""
        bos = self.spec.tokenizer.bos_token
        return not (self.spec.family.has_prefix or (bos and text.startswith(bos)))

    def _check(self, row: Row) -> None:
        if self._seq2seq and uses_tools(row.turns):
            raise BadRow(f"it has tools, calls or results, and {self.spec.name} has no place for them.")
        if any(turn.media for turn in row.turns if turn.role == "assistant"):
            raise BadRow("an answer holds an image. Move it to a user turn.")
        if self.image_tokens:
            for turn in row.turns:
                self.image_tokens.refuse_typed_markers(turn.text + "".join(call.arguments for call in turn.calls))
        elif row.images:
            raise BadRow(f"it has an image or a video, and {self.spec.name} reads only text. Choose a vision --model.")

    def _join(self, row: Row, source: str, decoder_ids: list[int]) -> EncodedRow:
        tokens = self.spec.tokenizer(source, add_special_tokens=self.adds_special_tokens(source), verbose=False)
        source_ids = list(tokens["input_ids"])
        input_ids = np.array(source_ids + decoder_ids, dtype=np.int64)
        supervised = np.arange(len(input_ids)) > len(source_ids)
        is_document = row.turns[0].role == "document"
        return EncodedRow(row.location, source, input_ids, supervised, (), (), len(source_ids), is_document)

    def _tokenize(self, row: Row, text: str, answers: tuple[Span, ...], everything: bool) -> EncodedRow:
        if self.image_tokens:
            row = self.image_tokens.in_row(row)
        expanded, answers, image_characters = self._expand_images(row, text, answers)
        # A tokenizer's `apply_chat_template` adds nothing to its template's text, though a processor's does.
        specials = self.adds_special_tokens(text) and (self.spec.reads_images or row.turns[0].role == "document")
        tokens = self.spec.tokenizer(expanded, add_special_tokens=specials, return_offsets_mapping=True, verbose=False)
        input_ids = np.array(tokens["input_ids"], dtype=np.int64)
        starts, ends = np.array(tokens["offset_mapping"]).reshape(-1, 2).T

        def touching(span: Span) -> NDArray[np.bool_]:
            return (ends > span[0]) & (starts < span[1])

        supervised = np.full(len(input_ids), everything)
        for span in answers:
            supervised |= touching(span)
        image_spans = []
        for span in image_characters:
            inside = np.flatnonzero(touching(span))
            supervised[inside] = False
            image_spans.append((int(inside[0]), int(inside[-1]) + 1))
        if self.image_tokens:
            supervised &= ~np.isin(input_ids, list(self.image_tokens.marker_ids))
        supervised[:1] = False  # nothing comes before it to predict it from
        encoded = EncodedRow(row.location, text, input_ids, supervised, row.images, tuple(image_spans))
        if not self.spec.family.has_prefix:
            return encoded
        before_answer = int(supervised.argmax()) if answers else len(input_ids)
        return replace(encoded, prefix_length=1 if row.turns[0].role == "document" else before_answer)

    def _expand_images(
        self, row: Row, text: str, answers: tuple[Span, ...]
    ) -> tuple[str, tuple[Span, ...], list[Span]]:
        if self.image_tokens is None:
            return text, answers, []
        placeholders = list(map(self._placeholder, row.images))
        expanded, *pieces = re.split(
            f"({'|'.join(map(re.escape, {self.image_tokens.placeholder, *placeholders}))})", text
        )
        if pieces[::2] != placeholders:
            what = "image(s)" if set(placeholders) <= {self.image_tokens.placeholder} else "image(s) or video(s)"
            order = " in another order" * (len(pieces) == 2 * len(placeholders))
            raise BadRow(
                f"it has {len(row.images)} {what}, and the model's chat template shows {len(pieces) // 2}{order}."
            )
        images = []
        for image, placeholder, tail in zip(row.images, placeholders, pieces[1::2], strict=True):
            expansion, at = self.expansion(image), len(expanded)
            growth = len(expansion) - len(placeholder)
            answers = tuple((start + growth, end + growth) if start > at else (start, end) for start, end in answers)
            images.append((at, at + len(expansion)))
            expanded += expansion + tail
        return expanded, answers, images

    def expansion(self, image: MediaFile) -> str:
        """The text that stands for an image or a clip."""
        if self.video_tokens and isinstance(image, VideoFile):
            return self.video_tokens.expansion(image)
        assert self.image_tokens is not None
        return self.image_tokens.expansion(image.width, image.height, is_among_others(image))

    def _placeholder(self, image: MediaFile) -> str:
        tokens = self.video_tokens if isinstance(image, VideoFile) else self.image_tokens
        assert tokens is not None
        return tokens.placeholder

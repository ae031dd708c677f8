"""Rows as the model sees them: decoded from the very tokens that a step takes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from vlm_finetune.data.boxes import Box, boxes_in
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.row import Frame, MediaFile, Row, VideoFile
from vlm_finetune.data.splits import Split


@dataclass(frozen=True)
class Piece:
    kind: Literal["context", "supervised", "image"]
    text: str
    """For an image, the model's placeholder. For a clip, its timestamps too, with one placeholder for each run."""
    tokens: int
    label: str = "image"


@dataclass(frozen=True)
class Sample:
    split: str
    location: str
    pieces: list[Piece]
    images: tuple[MediaFile, ...]
    is_truncated: bool
    boxes: tuple[Box, ...] = ()

    def boxes_on(self, image: int) -> tuple[Box, ...]:
        return tuple(box for box in self.boxes if box.image == image)

    def tokens(self, kind: str | None = None) -> int:
        return sum(piece.tokens for piece in self.pieces if kind in (None, piece.kind))

    def to_json(self) -> dict[str, Any]:
        spans = [piece.tokens for piece in self.pieces if piece.kind == "image"]
        return {
            "split": self.split,
            "location": self.location,
            "rendered": "".join(piece.text for piece in self.pieces),
            "supervised": [piece.text for piece in self.pieces if piece.kind == "supervised"],
            "tokens": self.tokens(),
            "supervised_tokens": self.tokens("supervised"),
            "truncated": self.is_truncated,
            "images": [
                {"path": image.path, "width": image.width, "height": image.height, "tokens": tokens}
                | ({"page": image.page} if image.page else {})
                | ({"times": times} if (times := _times(image)) else {})
                | ({"boxes": [box.to_json() for box in boxes]} if (boxes := self.boxes_on(place)) else {})
                for place, (image, tokens) in enumerate(zip(self.images, spans, strict=True))
            ],
        }


def samples(split: Split, name: str, encoder: RowEncoder, count: int | None) -> Iterator[Sample]:
    """Evenly spaced from the first row to the last, or all of them."""
    if split.parts:  # that many of each dataset, however small
        for part in split.parts.values():
            yield from samples(part, name, encoder, count)
        return
    places = np.linspace(0, len(split) - 1, len(split) if count is None else min(count, len(split)))
    for number in split.numbers[places.round().astype(int)]:
        rows, facts = split.index.sequences(number, encoder), split.index.facts[number]
        if facts["shared"] and len(rows) == 1:  # its answers are drawn
            rows = [encoder.encode_prompt(split.index.row(number))]
        for row, side in zip(rows, [" (chosen)", " (rejected)"] if len(rows) > 1 else [""], strict=True):
            boxes = tuple(_boxes(split.index.row(number), row.images))
            yield Sample(
                name, row.location + side, list(_pieces(row, encoder)), row.images, bool(facts["truncated"]), boxes
            )


def _boxes(row: Row, shown: tuple[MediaFile, ...]) -> Iterator[Box]:
    """A PDF's page is shown at another size than its own."""
    for box in (box for box in boxes_in(row.turns) if box.image < len(shown)):
        yield box.scaled(shown[box.image].width / row.images[box.image].width)


def _times(image: MediaFile) -> list[float]:
    if isinstance(image, Frame):
        return [image.clip.times[image.number]]
    return list(image.times) if isinstance(image, VideoFile) else []


def _label(image: MediaFile) -> str:
    times = ", ".join(f"{time:.1f}" for time in _times(image))
    return f"{'frame' if isinstance(image, Frame) else 'video'} at {times} s" if times else "image"


def _pieces(row: EncodedRow, encoder: RowEncoder) -> Iterator[Piece]:
    def decode(start: int, stop: int) -> str:
        return str(encoder.spec.tokenizer.decode(row.input_ids[start:stop], clean_up_tokenization_spaces=False))

    changes = (np.flatnonzero(np.diff(row.supervised)) + 1).tolist()
    edges = sorted({0, len(row), *changes, *(edge for span in row.image_spans for edge in span)})
    earlier = 0
    for start, stop in pairwise(edges):
        if encoder.image_tokens and (start, stop) in row.image_spans:
            image, mark = row.images[row.image_spans.index((start, stop))], encoder.image_tokens.placeholder
            text = re.sub(f"({re.escape(mark)})+", mark, decode(start, stop)) if isinstance(image, VideoFile) else mark
            yield Piece("image", text, stop - start, _label(image))
        else:
            # After the piece before it, since many tokenizers drop the space that a text starts with.
            text = decode(earlier, stop)[len(decode(earlier, start)) :]
            yield Piece("supervised" if row.supervised[start] else "context", text, stop - start)
        earlier = start

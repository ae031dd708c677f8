"""Shows rows as the model sees them, by decoding the very tokens that a training step takes."""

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
    """Represents a run of a row's tokens that are all of one kind: context, supervised text, or one image."""

    kind: Literal["context", "supervised", "image"]
    text: str
    """For an image, this is the model's placeholder. For a clip, it is the timestamps and their placeholders."""
    tokens: int
    label: str = "image"


@dataclass(frozen=True)
class Sample:
    """Represents one token sequence, divided into pieces for display. A preference pair gives two samples."""

    split: str
    location: str
    pieces: list[Piece]
    images: tuple[MediaFile, ...]
    is_truncated: bool
    boxes: tuple[Box, ...] = ()

    def boxes_on(self, image: int) -> tuple[Box, ...]:
        """Return the boxes that lie on the row's image at this position."""
        return tuple(box for box in self.boxes if box.image == image)

    def tokens(self, kind: str | None = None) -> int:
        """Return the number of tokens in the pieces of this kind, or in all pieces."""
        return sum(piece.tokens for piece in self.pieces if kind in (None, piece.kind))

    def to_json(self) -> dict[str, Any]:
        """Return the sample as an item of `rows` in `check --json`."""
        spans = [piece.tokens for piece in self.pieces if piece.kind == "image"]
        images = []
        for position, (image, tokens) in enumerate(zip(self.images, spans, strict=True)):
            always = {"path": image.path, "width": image.width, "height": image.height, "tokens": tokens}
            boxes = [box.to_json() for box in self.boxes_on(position)]
            optional = {"page": image.page, "times": _times(image), "boxes": boxes}
            images.append(always | {key: value for key, value in optional.items() if value})
        return {
            "split": self.split,
            "location": self.location,
            "rendered": "".join(piece.text for piece in self.pieces),
            "supervised": [piece.text for piece in self.pieces if piece.kind == "supervised"],
            "tokens": self.tokens(),
            "supervised_tokens": self.tokens("supervised"),
            "truncated": self.is_truncated,
            "images": images,
        }


def samples(split: Split, name: str, encoder: RowEncoder, count: int | None) -> Iterator[Sample]:
    """Yield `count` evenly spaced rows of each dataset, or all rows if `count` is None. `name` names the split."""
    for part in split.parts.values():
        yield from _samples_of_dataset(part, name, encoder, count)


def _samples_of_dataset(split: Split, name: str, encoder: RowEncoder, count: int | None) -> Iterator[Sample]:
    positions = np.linspace(0, len(split) - 1, len(split) if count is None else min(count, len(split)))
    for number in split.numbers[positions.round().astype(int)]:
        rows, facts = split.index.sequences(number, encoder), split.index.facts[number]
        if facts["shared"] and len(rows) == 1:  # Training generates this row's answers.
            rows = [encoder.encode_prompt(split.index.row(number))]
        for row, side in zip(rows, [" (chosen)", " (rejected)"] if len(rows) > 1 else [""], strict=True):
            boxes = tuple(_boxes(split.index.row(number), row.images))
            yield Sample(
                name, row.location + side, list(_pieces(row, encoder)), row.images, bool(facts["truncated"]), boxes
            )


def _boxes(row: Row, shown: tuple[MediaFile, ...]) -> Iterator[Box]:
    """Yield the row's boxes, scaled to the images as they are shown. A PDF's page is shown at another size."""
    for box in (box for box in boxes_in(row.turns) if box.image < len(shown)):
        yield box.scaled(shown[box.image].width / row.images[box.image].width)


def _times(image: MediaFile) -> list[float]:
    """Return the time in seconds of each video frame that the file stands for. A still image has none."""
    if isinstance(image, Frame):
        return [image.clip.times[image.number]]
    return list(image.times) if isinstance(image, VideoFile) else []


def _label(image: MediaFile) -> str:
    """Return the words that stand for an image on the terminal, such as "image" or "frame at 1.5 s"."""
    times = ", ".join(f"{time:.1f}" for time in _times(image))
    return f"{'frame' if isinstance(image, Frame) else 'video'} at {times} s" if times else "image"


def _pieces(row: EncodedRow, encoder: RowEncoder) -> Iterator[Piece]:
    """Cut the tokens wherever an image or the supervised text begins or ends, and decode each piece."""

    def decode(start: int, stop: int) -> str:
        return str(encoder.spec.tokenizer.decode(row.input_ids[start:stop], clean_up_tokenization_spaces=False))

    changes = (np.flatnonzero(np.diff(row.supervised)) + 1).tolist()
    # A user's collate_fn may train some tokens inside an image, such as newlines. The image is still one piece.
    changes = [change for change in changes if not any(start < change < end for start, end in row.image_spans)]
    edges = sorted({0, len(row), *changes, *(edge for span in row.image_spans for edge in span)})
    earlier = 0
    for start, stop in pairwise(edges):
        if encoder.image_tokens and (start, stop) in row.image_spans:
            image, mark = row.images[row.image_spans.index((start, stop))], encoder.image_tokens.placeholder
            text = re.sub(f"({re.escape(mark)})+", mark, decode(start, stop)) if isinstance(image, VideoFile) else mark
            yield Piece("image", text, stop - start, _label(image))
        else:
            # Decode it together with the piece before it, because many tokenizers drop a text's leading space.
            text = decode(earlier, stop)[len(decode(earlier, start)) :]
            yield Piece("supervised" if row.supervised[start] else "context", text, stop - start)
        earlier = start

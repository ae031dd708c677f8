"""A scanned dataset on disk. It is memory-mapped, so ranks and loader processes share one copy."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.boxes import Boxes
from vlm_finetune.data.encoding.branches import UNFORKED, Fork
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.plain_rows import PlainTurns
from vlm_finetune.data.index.bad_rows import Problem
from vlm_finetune.data.media.likeness import HASH_BYTES
from vlm_finetune.data.row import (
    Frame,
    ImageFile,
    MediaFile,
    Part,
    Reasoning,
    Row,
    Text,
    ToolCall,
    Tools,
    Turn,
    VideoFile,
    origin_of,
)
from vlm_finetune.data.subjects import Link, links_of
from vlm_finetune.utils.cache import CacheLease
from vlm_finetune.utils.errors import RunError
from vlm_finetune.utils.files import write_atomically

INDEX_VERSION = 13
DECODED_FILE = "decoded.npy"
NO_IMAGE = -1
Numbers = NDArray[np.int64]

_NAMES = ("offset", "tokens", "labels", "prefix_tokens", "prefix", "first_image", "image_count", "content", "truncated")
_FACTS = np.dtype([(name, np.int64) for name in (*_NAMES, *Fork._fields, "identity")])
_LINKS = np.dtype([("row", np.int64), ("kind", np.int64), ("name", "S32")])
_DECODED = np.dtype([("is_sound", bool), ("hash", np.uint8, HASH_BYTES)])

to_json = json.JSONEncoder(check_circular=False, default=vars).encode
"""As `json.dumps`, and an `MediaFile` or a `VideoFile` as its fields."""


class RowIndex:
    def __init__(self, folder: Path, hold: CacheLease | None = None) -> None:
        self.folder, self._hold = folder, hold

    @staticmethod
    def held(folder: Path) -> "RowIndex":
        """It is not evicted while the object lives."""
        return RowIndex(folder, CacheLease(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        return RowIndex.held, (self.folder,)

    def __len__(self) -> int:
        return len(self.facts)

    @cached_property
    def facts(self) -> NDArray[Any]:
        """For each row: its `tokens`, its `labels`, its `prefix_tokens` up to the end of its first image,
        a hash of that `prefix`, a hash of its `content`, whether it is `truncated`, the fields of its `Fork`,
        and the `identity` by which a later scan finds these."""
        return self._mapped("facts.npy")

    @cached_property
    def image_numbers(self) -> NDArray[np.int64]:
        """The images of all rows, in order. Images with the same content have the same number."""
        return self._mapped("images.npy")

    @cached_property
    def image_digests(self) -> NDArray[np.bytes_]:
        """By image number."""
        return self._mapped("digests.npy")

    @cached_property
    def links(self) -> NDArray[Any]:
        """What `links_of` gives for all rows: the number of the `row`, the `kind` of link, and its `name`."""
        return self._mapped("links.npy")

    def rows_without_group(self) -> Numbers:
        """Return the numbers of the rows that have no value in --group-column."""
        return np.setdiff1d(np.arange(len(self)), self.links["row"][self.links["kind"] == Link.GROUP])

    def decoded_images(self) -> NDArray[Any]:
        """Return by image number whether it has been decoded and `is_sound`, and its perceptual `hash` or zeros."""
        path = self.folder / DECODED_FILE
        return np.asarray(np.load(path)) if path.exists() else np.zeros(len(self.image_digests), dtype=_DECODED)

    def image_file(self, number: int) -> MediaFile:
        """Return the image with this number, as the first row that shows it names it."""
        digest = self.image_digests[number].decode()
        return next(file for file in self.row(self._first_rows[number]).all_images if file.digest == digest)

    @cached_property
    def _first_rows(self) -> Numbers:
        images, owners = self.images_of(np.arange(len(self)))
        return owners[np.unique(images, return_index=True)[1]]

    def row_digests(self, rows: Numbers) -> list[str]:
        """Return a digest of each row's text and images, which is the same wherever the row stands."""
        return [f"{content % 2**64:016x}" for content in self.facts["content"][rows].tolist()]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """`images`: how many are distinct. `digest`: of the rows' text and images, wherever the files lie.

        Also how many rows are bad or truncated, and what the scan recognised.
        """
        return dict(json.loads((self.folder / "summary.json").read_text(encoding="utf-8")))

    def _mapped(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))  # a memmap is slow to index

    def row(self, number: int) -> Row:
        with (self.folder / "rows.jsonl").open("rb") as file:
            file.seek(self.facts["offset"][number])
            return _row(json.loads(file.readline()))

    def encoded(self, number: int, encoder: RowEncoder) -> EncodedRow:
        """As it is trained, which may be cut short."""
        return self.sequences(number, encoder)[0]

    def sequences(self, number: int, encoder: RowEncoder) -> list[EncodedRow]:
        """Both sides of a pair, the chosen one first. Of a row without an answer, its prompt."""
        row, facts = self.row(number), self.facts[number]
        if not facts["labels"]:
            return [encoder.encode_prompt(row)]
        lengths = int(facts["tokens"]), int(facts["rejected_tokens"])
        sequences = []
        for side, counted in zip(row.sides, lengths, strict=False):
            encoded = encoder.encode(side)
            if len(encoded) < counted or (len(encoded) > counted and not facts["truncated"]):
                raise RunError(
                    f"{row.location} has {len(encoded):,} tokens, but {counted:,} were counted when the data was read. "
                    f"Delete the cached index {self.folder.parent} and start again. If that does not help, report it."
                )
            sequences.append(encoded.head(counted))
        return sequences

    def problems(self) -> Iterator[Problem]:
        """The rows that the scan left out."""
        with (self.folder / "bad_rows.jsonl").open(encoding="utf-8") as file:
            yield from (Problem(**json.loads(line)) for line in file)

    def images_of(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each image of these rows, and the place in `rows` of the row that has it."""
        counts, firsts = self.facts["image_count"][rows], self.facts["first_image"][rows]
        owners = np.repeat(np.arange(len(rows)), counts)
        within_row = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        return self.image_numbers[firsts[owners] + within_row], owners

    def leading_images(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each row's first image, or `NO_IMAGE`."""
        leading = np.full(len(rows), NO_IMAGE)
        has_image = self.facts["image_count"][rows] > 0
        leading[has_image] = self.image_numbers[self.facts["first_image"][rows][has_image]]
        return leading


class Measures(NamedTuple):
    """What it takes the tokenizer to know of a row."""

    tokens: int
    labels: int
    prefix_tokens: int
    prefix: int
    truncated: bool = False
    fork: Fork = UNFORKED

    @classmethod
    def of(cls, tokens: int, labels: int, prefix: Sequence[int], digests: Sequence[str], *rest: Any) -> Self:
        hashed = short_hash(array("q", prefix).tobytes() + "".join(digests[:1]).encode())
        return cls(tokens, labels, len(prefix), hashed, *rest)


class Entry(NamedTuple):
    """A row as the index keeps it."""

    line: bytes
    content: bytes
    identity: int
    """A hash of all that its measures depend on. 0 where they do not give the entry: an image or a turn was cut off."""
    measures: Measures
    image_digests: tuple[str, ...]
    columns: bytes = b""
    """Part of the dataset's digest, but not of what makes a row the same row."""
    has_clips: bool = False
    links: tuple[tuple[Link, str], ...] = ()

    @classmethod
    def of(cls, whole: Row, row: Row, encoded: EncodedRow, is_truncated: bool, fork: Fork = UNFORKED) -> Self:
        digests = tuple(origin_of(image.digest) for image in (*encoded.images, *row.all_images[len(row.images) :]))
        first = encoded.images[0] if encoded.images else None
        end = encoded.image_spans[len(first.clip.times) - 1 if isinstance(first, Frame) else 0][1] if first else 0
        end = encoded.prefix_length or end
        labels, prefix = int(encoded.supervised.sum()), encoded.input_ids[:end].tolist()
        return cls.measured(whole, Measures.of(len(encoded), labels, prefix, digests, is_truncated, fork), row, digests)

    @classmethod
    def measured(
        cls, whole: Row, measures: Measures, row: Row | None = None, digests: tuple[str, ...] | None = None
    ) -> Self:
        """`row` and `digests` are what is kept of `whole`, where that may not be all."""
        all_digests = tuple(image.digest for image in whole.all_images)
        row = replace(row, group=whole.group) if row else whole
        digests = all_digests if digests is None else digests
        content = _content(_as_json(whole, lambda _: None), digests, measures)
        if whole.rejected:
            content += json.dumps([_as_json(whole.rejected, lambda _: None), measures.fork.rejected_tokens]).encode()
        identity = identity_of(whole) if row == whole and digests == all_digests else 0
        columns = json.dumps(whole.columns).encode() if whole.columns else b""
        line = json.dumps(_saved(row)).encode() + b"\n"
        has_clips = any(isinstance(each, VideoFile) for each in row.all_images)
        return cls(line, content, identity, measures, digests, columns, has_clips, links_of(row))

    @classmethod
    def plain(
        cls, location: str, turns: PlainTurns, group: str | None, measure: Callable[[int], Measures | None]
    ) -> Self | None:
        """`measure` is given its identity."""
        blank = [(role, [part if type(part) is str else None for part in parts], own) for role, parts, own in turns]
        images = [part for _, parts, _ in turns for part in parts if type(part) is not str]
        digests = tuple([image.digest for image in images])
        identity = short_hash(content := _content(blank, digests))
        if (measures := measure(identity)) is None:
            return None
        content = _content(blank, digests, measures) if measures.truncated else content
        line = to_json([location, turns, (), None, None, group]).encode() + b"\n"
        links: tuple[tuple[Link, str], ...] = ()
        if group is not None or not images or any(image.document for image in images):  # most rows are spared this
            full_turns = tuple(Turn.of(role, *parts, trained=trained) for role, parts, trained in turns)
            links = links_of(Row(location, full_turns, group=group))
        return cls(line, content, identity, measures, digests, links=links)


def _content(turns: list[Any], digests: Sequence[str], measures: Measures | None = None) -> bytes:
    """Saved runs hold the digest of this, so its form never changes."""
    return to_json([turns, digests, measures.tokens] if measures and measures.truncated else [turns, digests]).encode()


def identity_of(row: Row) -> int:
    sides = ((_as_json(side, lambda _: None), [image.digest for image in side.images]) for side in row.sides)
    return short_hash(b"".join(_content(*side) for side in sides))


def _saved(row: Row) -> list[Any]:
    rejected = row.rejected and _saved(row.rejected)
    return [row.location, _as_json(row, asdict), row.accepted, rejected, row.columns, row.group]


def _row(saved: list[Any]) -> Row:
    location, saved_turns, accepted, rejected, columns, group = saved
    turns = tuple(Turn(role, tuple(map(saved_part, parts)), trained) for role, parts, trained in saved_turns)
    return Row(location, turns, tuple(accepted), rejected=rejected and _row(rejected), columns=columns, group=group)


def _as_json(row: Row, media: Callable[[Any], Any]) -> list[Any]:
    def saved(part: Part) -> Any:
        if isinstance(part, Boxes):
            return media(part) or part.text
        if isinstance(part, Reasoning):
            return {"reasoning": part.text}
        if isinstance(part, ToolCall | Tools):
            return {"tools": part.text} if isinstance(part, Tools) else {"call": [part.name, part.arguments]}
        return part.text if isinstance(part, Text) else media(part)

    return [[turn.role, list(map(saved, turn.parts)), turn.trained] for turn in row.turns]


def saved_part(saved: Any) -> Part:
    if isinstance(saved, str):
        return Text(saved)
    if "boxes" in saved:
        return Boxes.from_json(saved)
    if "times" in saved:
        stills = map(saved_part, saved["stills"])
        lists = {"times": saved["times"], "places": map(tuple, saved["places"]), "stills": stills}
        return VideoFile(**saved | {name: tuple(values) for name, values in lists.items()})
    if "call" in saved or "tools" in saved:
        return Tools(saved["tools"]) if "tools" in saved else ToolCall(*saved["call"])
    return Reasoning(saved["reasoning"]) if "reasoning" in saved else ImageFile(**saved)


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def write_array(path: Path, values: NDArray[Any]) -> None:
    """Add a file to an index that other processes may be reading."""
    np.save(content := BytesIO(), values)
    write_atomically(path, content.getvalue())


def write_index(folder: Path, entries: Iterable[Entry | Problem]) -> dict[str, Any]:
    """All but the summary, whose figures it returns."""
    facts, image_numbers = array("q"), array("q")
    number_of: dict[str, int] = {}
    links: list[tuple[int, Link, str]] = []
    row_count = 0
    content, offset, bad, truncated, has_clips = hashlib.sha256(), 0, 0, 0, False
    with (folder / "rows.jsonl").open("wb") as file, (folder / "bad_rows.jsonl").open("w") as bad_rows:
        for entry in entries:
            if isinstance(entry, Problem):
                bad += 1
                bad_rows.write(json.dumps(asdict(entry)) + "\n")
                continue
            measures, digests = entry.measures, entry.image_digests
            links += [(row_count, *link) for link in entry.links]
            row_count += 1
            facts.extend([offset, *measures[:4], len(image_numbers), len(digests), short_hash(entry.content)])
            facts.extend([measures.truncated, *measures.fork, entry.identity])
            image_numbers.extend([number_of.setdefault(digest, len(number_of)) for digest in digests])
            content.update(entry.content + entry.columns)
            truncated += measures.truncated
            has_clips |= entry.has_clips
            offset += file.write(entry.line)
    np.save(folder / "facts.npy", np.frombuffer(facts, dtype=_FACTS))
    np.save(folder / "links.npy", np.array(links, dtype=_LINKS))
    np.save(folder / "images.npy", np.frombuffer(image_numbers, dtype=np.int64))
    np.save(folder / "digests.npy", np.array(list(number_of), dtype="S32"))
    return {
        "images": len(number_of),
        "digest": content.hexdigest(),
        "bad_rows": bad,
        "truncated_rows": truncated,
        "has_clips": has_clips,
    }

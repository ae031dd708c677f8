"""The one form that every dataset is turned into: messages of typed parts."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Role = Literal["system", "user", "assistant", "tool", "document"]
"""A document is plain text: it stands alone, is rendered without a chat template, and all of it is trained.
The tool turns after an answer hold the results of its calls, in their order."""
MEDIA_KEY = "$media"
"""Marks the place of an image or a video in `Row.record`."""


class BadRow(Exception):
    """One row cannot be used. The message leaves out where the row is."""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    """What the assistant thinks before it answers. It is no part of the turn's `text`."""

    text: str
    key: str = field(default="reasoning_content", compare=False)
    """What the data calls it, for messages."""


def split_reasoning(text: str) -> tuple[str, str]:
    """An inline `<think>` block, which a prompt may have opened, and the answer after it."""
    thought, closed, answer = text.rpartition("</think>")
    if not closed:
        thought, answer = (text, "") if text.lstrip().startswith("<think>") else ("", text)
    return thought.strip().removeprefix("<think>").strip(), answer.strip() if closed else answer


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default="", compare=False, repr=False)
    """The data's own, which only serves to put results in order."""

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": json.loads(self.arguments)}


@dataclass(frozen=True)
class Tools:
    """Those that the model may call. They stand in the first user turn, and the template places them."""

    text: str
    """A JSON list in OpenAI's form."""

    @property
    def listed(self) -> list[dict[str, Any]]:
        return list(json.loads(self.text))


@dataclass(frozen=True)
class ImageReference:
    """An image as the data names it. Reading a row turns each into an `MediaFile`."""

    source: str | bytes | None = None
    """A path, a URL or a file's bytes. None until the layout has taken it from the row's image column."""
    number: int | None = None
    """Its place in that column, where it is not the next one."""
    page: str | None = None
    """Those of a PDF or a TIFF that are meant, such as `2` or `1,4-6`. None for all."""


@dataclass(frozen=True)
class MediaFile:
    """A file that a row shows to the model: an `ImageFile` or a `VideoFile`."""

    path: str
    digest: str
    """Of the file's content. It is the image's identity."""
    width: int
    height: int
    """The size is the one after EXIF rotation."""
    page: int | None = None
    """From 1, where it is a page of a PDF or of a multi-page TIFF. Each page has a digest of its own."""
    is_scalable: bool = False
    """A PDF's page is drawn at whatever size this object has: in points, until it is encoded for a model."""
    document: str | None = field(default=None, compare=False)
    """For a page, the digest of the whole PDF or TIFF file."""

    def scaled(self, scale: float) -> Self:
        """Any other image keeps its pixels."""
        width, height = (max(round(side * scale), 1) for side in (self.width, self.height))
        return replace(self, width=width, height=height) if self.is_scalable else self


@dataclass(frozen=True)
class ImageFile(MediaFile):
    """A still image, or one page of a document."""


@dataclass(frozen=True, kw_only=True)
class VideoReference(ImageReference):
    """A video as the data names it. Reading a row turns each into a `VideoFile`."""

    frames: tuple[str | bytes, ...] = ()
    """Where it is a list of images. `source` is then the first."""
    rate: float = 1.0
    """Of a list or a folder of images, in frames a second."""


@dataclass(frozen=True, kw_only=True)
class VideoFile(MediaFile):
    """The frames that were chosen of a clip. They travel as one image does, and the digest covers the choice."""

    times: tuple[float, ...]
    seconds: float
    places: tuple[tuple[int, int], ...] = ()
    """In a video file, the timestamps of each frame's keyframe and of the frame, in the file's own unit."""
    modified: int = 0
    stills: tuple[MediaFile, ...] = ()
    """In place of those two, for a list of images."""

    def as_images(self) -> Iterator["Frame"]:
        for number in range(len(self.times)):
            yield Frame(self.path, f"{self.digest}-{number}", self.width, self.height, clip=self, number=number)


@dataclass(frozen=True, kw_only=True)
class Frame(ImageFile):
    """Only in an encoded row, for a model that has no video processor."""

    clip: VideoFile
    number: int


def origin_of(digest: str) -> str:
    """That of a frame or of another view of an image begins with the one that the index and the sampler know."""
    return digest.partition("-")[0]


Part = Text | Reasoning | ToolCall | Tools | ImageReference | MediaFile


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    trained: bool = True
    """False for an assistant turn that is context only."""
    call_id: str = field(default="", compare=False, repr=False)
    """Of a tool turn while it is read: the data's id of its call."""

    @classmethod
    def of(cls, role: Role, *parts: str | Part, trained: bool = True) -> Self:
        return cls(role, tuple(Text(part) if isinstance(part, str) else part for part in parts), trained)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def media(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if not isinstance(part, ToolCall | Tools | Text | Reasoning))

    @property
    def reasoning(self) -> Reasoning | None:
        return next((part for part in self.parts if isinstance(part, Reasoning)), None)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))


def uses_tools(turns: Sequence[Turn]) -> bool:
    return any(turn.role == "tool" or any(isinstance(part, ToolCall | Tools) for part in turn.parts) for turn in turns)


@dataclass(frozen=True)
class Row:
    location: str
    turns: tuple[Turn, ...]
    accepted: tuple[str, ...] = ()
    """Where the data lists several right answers: all of them, with `answer` and any repeats. Otherwise empty."""
    rejected: "Row | None" = None
    """The other side of a preference pair, with the prompt. Its images may be others."""
    columns: dict[str, Any] | None = field(default=None, hash=False)
    """The record's own, where a reward function needs them."""
    dataset: str | None = None
    """Its dataset's name, in a mixed run."""
    group: str | None = None
    """Its value in --group-column, if it has one."""
    record: dict[str, Any] | None = field(default=None, hash=False)
    """The raw record that `data.collate_fn` gets, or None in a run without one.

    An image in it is an `ImageReference` at first. `resolved` replaces that with `{MEDIA_KEY: [digest, ...]}`.
    """

    @property
    def sides(self) -> tuple["Row", ...]:
        return (self, self.rejected) if self.rejected else (self,)

    @property
    def all_images(self) -> tuple[MediaFile, ...]:
        """With those that only its rejected side shows."""
        others = self.rejected.images if self.rejected else ()
        return (*self.images, *(image for image in others if image not in self.images))

    @property
    def images(self) -> tuple[MediaFile, ...]:
        return tuple(part for turn in self.turns for part in turn.parts if isinstance(part, MediaFile))

    @property
    def references(self) -> list[ImageReference]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImageReference)]

    @property
    def answer(self) -> str | None:
        """The text of the closing assistant turn, if the row ends with one."""
        return self.turns[-1].text if self.turns[-1].role == "assistant" else None

    @property
    def prompt(self) -> tuple[Turn, ...]:
        """All before that answer."""
        return self.turns if self.answer is None else self.turns[:-1]

    @property
    def has_reasoning(self) -> bool:
        """Before that answer: as a part, or in the tags that templates take it out of."""
        return self.answer is not None and (self.turns[-1].reasoning is not None or "</think>" in self.answer)

    @property
    def question(self) -> str:
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), "")

    @property
    def tools(self) -> Tools | None:
        return next((part for turn in self.turns for part in turn.parts if isinstance(part, Tools)), None)

    def with_tools(self, text: str | None) -> Self:
        first = next((turn for turn in self.turns if turn.role == "user"), None)
        if not (text and first):
            return self
        turns, offering = list(self.turns), replace(first, parts=(*first.parts, Tools(text)))
        turns[turns.index(first)] = offering
        return replace(self, turns=tuple(turns))

    def with_system(self, text: str | None) -> Self:
        """For a chat that has no system turn of its own."""
        if not text or self.turns[0].role in ("system", "document"):
            return self
        return replace(self, turns=(Turn.of("system", text), *self.turns))

    def with_images(self, change: Callable[[MediaFile], MediaFile]) -> Self:
        def parts(turn: Turn) -> tuple[Part, ...]:
            return tuple(change(part) if isinstance(part, MediaFile) else part for part in turn.parts)

        return replace(self, turns=tuple(replace(turn, parts=parts(turn)) for turn in self.turns))

    def with_context(self, count: int) -> Self:
        """No answer among that many first turns is trained."""
        context = (replace(turn, trained=turn.role != "assistant") for turn in self.turns[:count])
        return replace(self, turns=(*context, *self.turns[count:]))

    def resolved(self, resolve: Callable[[ImageReference], Part | tuple[Part, ...]]) -> Self:
        """With each reference replaced, in order. A document may stand for several pages."""

        def parts(turn: Turn) -> tuple[Part, ...]:
            found = (resolve(part) if isinstance(part, ImageReference) else part for part in turn.parts)
            return tuple(part for each in found for part in (each if isinstance(each, tuple) else (each,)))

        turns = tuple(Turn(turn.role, parts(turn), turn.trained) for turn in self.turns)
        rejected = self.rejected and replace(self.rejected, location=self.location).resolved(resolve)
        record = self.record and _resolved_cells(self.record, resolve)
        return replace(self, turns=turns, rejected=rejected, record=record)


def _resolved_cells(value: Any, resolve: Callable[[ImageReference], Part | tuple[Part, ...]]) -> Any:
    """Return a raw record's value with the digests of the files that `resolve` finds in place of their references."""
    if isinstance(value, dict):
        return {name: _resolved_cells(item, resolve) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolved_cells(item, resolve) for item in value]
    if not isinstance(value, ImageReference):
        return value
    found = resolve(value)
    digests = [file.digest for file in (found if isinstance(found, tuple) else (found,)) if isinstance(file, MediaFile)]
    return {MEDIA_KEY: digests} if digests else value


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """Without the end token."""
    text: str
    """Without the reasoning, where the prompt opened it and the model closed it."""
    finished: bool
    """False where the token limit came before an end token."""
    end_token: int | None = None
    prompt_tokens: int = 0
    confidence: float = 1.0
    """The probability that the model, at temperature 1 and with no schema, writes just this answer and then ends.

    Where it reasons first, that is the probability given its reasoning.
    """
    redrawn: int = 0
    """How many draws hit an image or a video token, and were drawn again without those."""
    calls: tuple[ToolCall, ...] | None = None
    """Once `replies.with_calls` has taken them out of the text.

    None for a row that has no tools, and where the model's syntax for calls is unknown.
    """
    cut_in_reasoning: bool = False
    """The token limit came before the answer, so `text` is the reasoning."""

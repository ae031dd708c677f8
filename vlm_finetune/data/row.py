"""Defines `Row`, the one form that every dataset is turned into: a list of turns, each made of typed parts."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

Role = Literal["system", "user", "assistant", "tool", "document"]
"""A document is plain text: it stands alone, is rendered without a chat template, and all of it is trained.
The tool turns after an answer contain the results of its calls, in the order of the calls."""

MEDIA_KEY = "$media"
"""Marks the place of an image or a video in `Row.record`."""


class BadRow(Exception):
    """Raised when one row cannot be used. The message gives the cause, and the caller adds the row's location."""


@dataclass(frozen=True)
class Text:
    """Represents a piece of plain text in a turn."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """Contains what the assistant thinks before it answers. It is not included in the turn's `text`."""

    text: str
    key: str = field(default="reasoning_content", compare=False)
    """The key under which the data has the reasoning. Error messages name it."""


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a text into its inline `<think>` block and the answer after it. The prompt may have opened the block."""
    thought, closing_tag, answer = text.rpartition("</think>")
    if closing_tag:
        answer = answer.strip()
    elif text.lstrip().startswith("<think>"):
        thought, answer = text, ""
    return thought.strip().removeprefix("<think>").strip(), answer


@dataclass(frozen=True)
class ToolCall:
    """Represents one call of a tool by the assistant."""

    name: str
    arguments: str
    """The arguments as the text of a JSON object."""
    id: str = field(default="", compare=False, repr=False)
    """The call's id in the data. It is used only to put the results in order."""

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": json.loads(self.arguments)}


@dataclass(frozen=True)
class Tools:
    """Contains the tools that the model may call.

    A row keeps them in its first user turn, and the chat template places them.
    """

    text: str
    """The text of a JSON list in OpenAI's format."""

    @property
    def listed(self) -> list[dict[str, Any]]:
        return list(json.loads(self.text))


@dataclass(frozen=True)
class MediaReference:
    """Represents an image or a video as the data names it, before its file is found.

    `Row.resolved` makes it a `MediaFile`.
    """

    source: str | bytes | None = None
    """A path, a URL or a file's bytes. It is None until the layout has taken it from the row's image column."""
    number: int | None = None
    """The image's position in that column. None means the next image."""


@dataclass(frozen=True)
class ImageReference(MediaReference):
    """Represents an image or a document as the data names it."""

    page: str | None = None
    """The chosen pages of a PDF or a TIFF, such as `2` or `1,4-6`. None means all pages."""


@dataclass(frozen=True)
class MediaFile:
    """Represents a file that a row shows to the model: an `ImageFile` or a `VideoFile`."""

    path: str
    digest: str
    """A hash of the file's content. Two files with the same digest count as the same image."""
    width: int
    height: int
    """The width and the height are measured after EXIF rotation."""
    page: int | None = None
    """The page's number from 1, in a PDF or a multi-page TIFF. Each page has a digest of its own."""
    is_scalable: bool = False
    """True for a PDF page, which is drawn at whatever size this object has. That is in points until it is encoded."""
    document: str | None = field(default=None, compare=False)
    """For a page, the digest of the whole PDF or TIFF file."""

    def scaled(self, scale: float) -> Self:
        """Return a PDF page at another size. Any other image is returned unchanged."""
        width, height = (max(round(side * scale), 1) for side in (self.width, self.height))
        return replace(self, width=width, height=height) if self.is_scalable else self


@dataclass(frozen=True)
class ImageFile(MediaFile):
    """Represents a still image, or one page of a document."""


@dataclass(frozen=True, kw_only=True)
class VideoReference(MediaReference):
    """Represents a video as the data names it."""

    frames: tuple[str | bytes, ...] = ()
    """The frames, if the data gives the video as a list of images. `source` is then the first frame."""
    rate: float = 1.0
    """The frames per second of a list or a folder of images."""


@dataclass(frozen=True, kw_only=True)
class VideoFile(MediaFile):
    """Contains the frames that were chosen from a video.

    They count as one image, and the digest depends on the choice.
    """

    times: tuple[float, ...]
    """The time of each chosen frame, in seconds."""
    seconds: float
    """The length of the whole video."""
    places: tuple[tuple[int, int], ...] = ()
    """For a video file: the timestamps of each frame's keyframe and of the frame itself, in the file's own unit."""
    modified: int = 0
    """For a video file: its modification time."""
    stills: tuple[ImageFile, ...] = ()
    """For a video that is a list of images: the chosen images."""

    def as_images(self) -> Iterator["Frame"]:
        """Yield each chosen frame as a still image."""
        for number in range(len(self.times)):
            yield Frame(self.path, f"{self.digest}-{number}", self.width, self.height, clip=self, number=number)


@dataclass(frozen=True, kw_only=True)
class Frame(ImageFile):
    """Represents one frame of a video.

    An encoded row has frames in place of a video if the model has no video processor.
    """

    clip: VideoFile
    number: int


def origin_of(digest: str) -> str:
    """Return the digest of the file that a frame, or another variant of an image, was made from.

    A variant's digest is that digest, a hyphen and a suffix. The index and the sampler know only the file's digest.
    """
    return digest.partition("-")[0]


Part = Text | Reasoning | ToolCall | Tools | MediaReference | MediaFile


@dataclass(frozen=True)
class Turn:
    """Represents one message of a conversation."""

    role: Role
    parts: tuple[Part, ...]
    trained: bool = True
    """False for an assistant turn that is only context, and carries no loss."""
    call_id: str = field(default="", compare=False, repr=False)
    """For a tool turn, the data's id of the call that it answers. It is kept only while the row is read."""

    @classmethod
    def of(cls, role: Role, *parts: str | Part, trained: bool = True) -> Self:
        """Make a turn from parts, where a plain string stands for `Text`."""
        return cls(role, tuple(Text(part) if isinstance(part, str) else part for part in parts), trained)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def media(self) -> tuple[Part, ...]:
        """Return the turn's images and videos, as references or as files."""
        return tuple(part for part in self.parts if not isinstance(part, ToolCall | Tools | Text | Reasoning))

    @property
    def reasoning(self) -> Reasoning | None:
        return next((part for part in self.parts if isinstance(part, Reasoning)), None)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))


def uses_tools(turns: Sequence[Turn]) -> bool:
    """Return whether any turn offers tools, calls one, or gives a tool's result."""
    return any(turn.role == "tool" or any(isinstance(part, ToolCall | Tools) for part in turn.parts) for turn in turns)


@dataclass(frozen=True)
class Row:
    """Represents one example of a dataset, as a conversation."""

    location: str
    """Where the row stands in the user's data, such as `rows.jsonl:12`."""
    turns: tuple[Turn, ...]
    accepted: tuple[str, ...] = ()
    """All right answers, with `answer` and any repeats, if the data lists several. Otherwise it is empty."""
    rejected: "Row | None" = None
    """The rejected side of a preference pair, with its prompt. It may show other images than the chosen side."""
    columns: dict[str, Any] | None = field(default=None, hash=False)
    """The record's columns, if a reward function needs them."""
    dataset: str | None = None
    """The name of the row's dataset, in a run that mixes several."""
    group: str | None = None
    """The row's value in --group-column, if it has one."""
    record: dict[str, Any] | None = field(default=None, hash=False)
    """The raw record that `data.collate_fn` gets, or None in a run without one.

    An image in it is a `MediaReference` at first. `resolved` replaces that with `{MEDIA_KEY: [digest, ...]}`.
    """

    @property
    def sides(self) -> tuple["Row", ...]:
        """Return the chosen and the rejected side of a preference pair, or else the row alone."""
        return (self, self.rejected) if self.rejected else (self,)

    @property
    def all_images(self) -> tuple[MediaFile, ...]:
        """Return the row's images, followed by the images that only its rejected side shows."""
        others = self.rejected.images if self.rejected else ()
        return (*self.images, *(image for image in others if image not in self.images))

    @property
    def images(self) -> tuple[MediaFile, ...]:
        """Return the row's images and videos, in order."""
        return tuple(part for turn in self.turns for part in turn.parts if isinstance(part, MediaFile))

    @property
    def references(self) -> list[MediaReference]:
        """Return the images and videos whose files have yet to be found."""
        return [part for turn in self.turns for part in turn.parts if isinstance(part, MediaReference)]

    @property
    def answer(self) -> str | None:
        """Return the text of the last turn if that is the assistant's, or else None."""
        return self.turns[-1].text if self.turns[-1].role == "assistant" else None

    @property
    def prompt(self) -> tuple[Turn, ...]:
        """Return all turns before the final answer."""
        return self.turns if self.answer is None else self.turns[:-1]

    @property
    def has_reasoning(self) -> bool:
        """Return whether reasoning comes before the final answer, as a part of its own or in `<think>` tags."""
        return self.answer is not None and (self.turns[-1].reasoning is not None or "</think>" in self.answer)

    @property
    def question(self) -> str:
        """Return the text of the last user turn."""
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), "")

    @property
    def tools(self) -> Tools | None:
        return next((part for turn in self.turns for part in turn.parts if isinstance(part, Tools)), None)

    def with_tools(self, text: str | None) -> Self:
        """Return the row with this JSON list of tools added to its first user turn."""
        first = next((turn for turn in self.turns if turn.role == "user"), None)
        if not (text and first):
            return self
        turns = list(self.turns)
        turns[turns.index(first)] = replace(first, parts=(*first.parts, Tools(text)))
        return replace(self, turns=tuple(turns))

    def with_system(self, text: str | None) -> Self:
        """Return the row with this system turn in front, unless the row has one already or is a document."""
        if not text or self.turns[0].role in ("system", "document"):
            return self
        return replace(self, turns=(Turn.of("system", text), *self.turns))

    def with_suffix(self, text: str | None) -> Self:
        """Return the row with this text on a new line after each question that does not end with it already."""

        def extended(turn: Turn) -> Turn:
            places = [place for place, part in enumerate(turn.parts) if isinstance(part, Text) and part.text.strip()]
            if not (text and places) or turn.role != "user" or turn.text.rstrip().endswith(text.strip()):
                return turn
            parts: list[Any] = list(turn.parts)
            last = parts[places[-1]]
            parts[places[-1] : places[-1] + 1] = (
                [Text(f"{last.text}\n{text}")] if type(last) is Text else [last, Text(f"\n{text}")]
            )
            return replace(turn, parts=tuple(parts))

        return replace(self, turns=tuple(map(extended, self.turns))) if text else self

    def with_images(self, change: Callable[[MediaFile], MediaFile]) -> Self:
        """Return the row with `change` applied to each image and video of its turns."""

        def parts(turn: Turn) -> tuple[Part, ...]:
            return tuple(change(part) if isinstance(part, MediaFile) else part for part in turn.parts)

        return replace(self, turns=tuple(replace(turn, parts=parts(turn)) for turn in self.turns))

    def with_context(self, count: int) -> Self:
        """Return the row with the answers among its first `count` turns marked as context, which is not trained."""
        context = (replace(turn, trained=turn.role != "assistant") for turn in self.turns[:count])
        return replace(self, turns=(*context, *self.turns[count:]))

    def resolved(self, resolve: Callable[[MediaReference], Part | tuple[Part, ...]]) -> Self:
        """Return the row with each reference replaced by what `resolve` finds. A document may give several pages."""

        def expanded(part: Part) -> tuple[Part, ...]:
            found = resolve(part) if isinstance(part, MediaReference) else part
            return found if isinstance(found, tuple) else (found,)

        def in_record(value: Any) -> Any:
            files = expanded(value) if isinstance(value, MediaReference) else ()
            digests = [file.digest for file in files if isinstance(file, MediaFile)]
            return {MEDIA_KEY: digests} if digests else value

        turns = tuple(
            Turn(turn.role, tuple(new for part in turn.parts for new in expanded(part)), turn.trained)
            for turn in self.turns
        )
        rejected = self.rejected and replace(self.rejected, location=self.location).resolved(resolve)
        return replace(self, turns=turns, rejected=rejected, record=map_leaves(self.record, in_record))


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts and lists, with `change` applied to every other value in them."""
    if isinstance(value, dict):
        return {name: map_leaves(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    return change(value)


@dataclass(frozen=True)
class Generation:
    """Represents an answer that a model has generated."""

    token_ids: list[int]
    """The generated tokens, without the end token."""
    text: str
    """The decoded answer. Reasoning is left out if the prompt opened it and the model closed it."""
    finished: bool
    """False if the token limit came before an end token."""
    end_token: int | None = None
    prompt_tokens: int = 0
    confidence: float = 1.0
    """The probability that the model, at temperature 1 and with no schema, writes exactly this answer and then ends.

    If the model reasons first, this is the probability given its reasoning.
    """
    redrawn: int = 0
    """How many samples hit an image or a video token, and were sampled again without those tokens."""
    calls: tuple[ToolCall, ...] | None = None
    """The tool calls, once `with_calls` has taken them out of the text.

    It is None for a row that has no tools, and if the model's syntax for calls is unknown.
    """
    with_reasoning: str | None = field(default=None, compare=False)
    """All that the model wrote, if the prompt opened its reasoning and `text` therefore leaves that out."""
    cut_in_reasoning: bool = False
    """True if the token limit came before the answer began, so that `text` is the reasoning."""
    markup: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The special and added tokens of the model that answered. Error rates leave out those that are tags."""
    probabilities: dict[str, float] | None = field(default=None, hash=False)
    """For an answer that was chosen, the probability of each choice. `confidence` is then the highest of them."""
    field_confidence: dict[str, float] | None = field(default=None, hash=False)
    """For a JSON object, the probability of each field's value, by its dotted name, if that was asked for."""

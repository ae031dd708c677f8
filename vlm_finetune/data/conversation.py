"""The one form that every dataset layout is turned into."""

from dataclasses import dataclass
from typing import Any, Literal, Self

Role = Literal["system", "user", "assistant", "document"]
"""A document is plain text: it stands alone, is rendered without a chat template, and all of it is trained."""

IMAGE = None
Part = str | None
"""Text, or `IMAGE` for the place of the row's next image."""


class BadRow(Exception):
    """One row cannot be used. The message leaves out where the row is."""


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    trained: bool = True
    """False for an assistant turn that is context only."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if part is not IMAGE)


@dataclass(frozen=True)
class ImageFile:
    path: str
    digest: str
    """Of the file's content. It is the image's identity."""
    width: int
    height: int
    """The size is the one after EXIF rotation."""


@dataclass(frozen=True)
class Conversation:
    """A row as a layout reads it. Each image is a path, as written in the data, or a file's bytes."""

    turns: tuple[Turn, ...]
    images: tuple[str | bytes, ...] = ()


@dataclass(frozen=True)
class Row:
    """A conversation whose images have been found."""

    location: str
    turns: tuple[Turn, ...]
    images: tuple[ImageFile, ...] = ()

    @property
    def answer(self) -> str | None:
        """The text of the closing assistant turn, if the row ends with one."""
        return self.turns[-1].text if self.turns[-1].role == "assistant" else None

    @property
    def question(self) -> str:
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), "")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        turns = tuple(Turn(turn["role"], tuple(turn["parts"]), turn["trained"]) for turn in fields["turns"])
        return cls(fields["location"], turns, tuple(ImageFile(**image) for image in fields["images"]))

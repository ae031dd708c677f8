"""Reads a row's videos, and puts each at its position in the text."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vlm_finetune.data.column_names import VIDEOS, chosen_names
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.unsupported_keys import refusal
from vlm_finetune.data.layouts.values import image_of, is_empty, unpacked
from vlm_finetune.data.media.images import is_image_name, suffix_of
from vlm_finetune.data.media.videos import is_video_name, video_suffix_of
from vlm_finetune.data.row import BadRow, MediaReference, Part, Row, Text, Turn, VideoReference
from vlm_finetune.utils.terminal import counted

VIDEO_PARTS = ("video", "video_url", "input_video")
TAG = "<video>"
# As with images, the line break between a tag and the text is removed with the tag.
_TAGS = re.compile(rf"\n{TAG}\s*$|{TAG}\n?")
_RATES = ("fps", "sample_fps", "frame_rate")
_CUTS = re.compile(r"(video|clip)_(start|end)|(start|end)_(time|frame|sec|seconds)")


def video_part(cells: Cells) -> VideoReference:
    """Read a video part of a turn. A part without a source stands for the next video in the row's column."""
    value = cells.take(cells.filled((*VIDEO_PARTS, "url", "path", "source", "value", "frames")))
    return _video(value, cells) if value else VideoReference()


def place_videos(turns: list[Turn], cells: Cells, after_text: bool, place_images: Callable[[list[Turn]], Row]) -> Row:
    """Return a row with its images and its videos in position.

    `place_images` runs first. Meanwhile each video part is a <video> tag in the text, so that it is not taken for an
    image.
    """
    video_parts = [part for turn in turns for part in turn.parts if isinstance(part, VideoReference)]
    if any(isinstance(part, VideoReference) for turn in turns if turn.role == "assistant" for part in turn.parts):
        raise BadRow("an answer contains a video. Move it to a user turn.")
    row = place_images(list(map(_with_tags, turns)) if video_parts else turns)
    is_wanted = cells.settings.image_column != ""
    # Beside an image, a `video_path` only says where the image came from.
    names = VIDEOS[:2] if video_parts or row.references else VIDEOS
    column = videos_in(cells, cells.filled(names)) if is_wanted else []
    asking = [turn for turn in row.turns if turn.role != "assistant"]
    # Without a video, <video> is more often HTML.
    is_ignored = not {*VIDEOS}.isdisjoint(chosen_names(cells.settings.ignore_keys))
    is_announced = not is_ignored and any(turn.text.startswith(f"{TAG}\n") for turn in asking)
    if video_parts or column or cells.first(VIDEOS[:2]) or is_announced:
        tags = sum(turn.text.count(TAG) for turn in asking)
        row = _placed(row, _in_order(video_parts, column, tags), tags, after_text)
    return row.resolved(lambda media: _video(media.source, cells) if _is_video(media) else media)


def with_video_tags(turns: list[Turn]) -> list[Turn]:
    """Replace each <image> by <video>, for a row that has only videos. LLaVA's video datasets are written so."""
    if any(TAG in turn.text for turn in turns):
        return turns

    def renamed(part: Part) -> Part:
        return Text(part.text.replace("<image>", TAG)) if isinstance(part, Text) else part

    return [replace(turn, parts=tuple(map(renamed, turn.parts))) if turn.role == "user" else turn for turn in turns]


def _with_tags(turn: Turn) -> Turn:
    """Replace each video part of a turn by a <video> tag."""

    def is_video(part: Part) -> bool:
        return isinstance(part, VideoReference)

    repeats_parts = 0 < turn.text.count(TAG) == sum(map(is_video, turn.parts))  # some tools write a tag and a part
    parts = (
        Text(_TAGS.sub("", part.text)) if repeats_parts and isinstance(part, Text) else part for part in turn.parts
    )
    return replace(turn, parts=tuple(Text(TAG) if is_video(part) else part for part in parts))


def _in_order(video_parts: list[VideoReference], column: list[VideoReference], tags: int) -> list[VideoReference]:
    """Return a row's videos in order, from its parts and its column. Raise BadRow if the tags' count differs."""
    if video_parts and all(part.source for part in video_parts) and len(column) in (0, len(video_parts)):
        videos = video_parts  # a video column, if there is one, only repeats them
    else:
        rest = iter(column)
        videos = [*filter(None, (part if part.source else next(rest, None) for part in video_parts)), *rest]
    if tags and tags != len(videos):
        found = f"it has {counted(len(videos), 'video')}, and its text has {counted(tags, 'video tag')}"
        raise BadRow(f"{found}. Write one {TAG} for each video.")
    return videos


def _placed(row: Row, videos: list[VideoReference], tags: int, after_text: bool) -> Row:
    """Put the videos at the row's <video> tags or, if there are none, into its first user turn."""
    turns, rest = list(row.turns), iter(videos)
    if not tags:
        first = next(number for number, turn in enumerate(turns) if turn.role == "user")
        parts = turns[first].parts
        turns[first] = replace(turns[first], parts=(*parts, *videos) if after_text else (*videos, *parts))
    for number, turn in enumerate(turns):
        if turn.role != "assistant" and TAG in turn.text:
            turns[number] = replace(turn, parts=tuple(piece for part in turn.parts for piece in _split(part, rest)))
    return replace(row, turns=tuple(turns))


def _split(part: Part, videos: Iterator[VideoReference]) -> list[Part]:
    """Split a text part at each <video> tag, and put the next video there."""
    if not isinstance(part, Text) or TAG not in part.text:
        return [part]
    first, *others = map(Text, _TAGS.split(part.text))
    pieces: list[Part] = [first]
    for text in others:
        pieces += [next(videos), text]
    return [piece for piece in pieces if piece != Text("")]


def videos_in(cells: Cells, name: str | None) -> list[VideoReference]:
    """Return the videos in a column. A list of images counts as the frames of one clip."""
    cell = unpacked(cells.take(name), name or "", opening=r"""["'{\[]""")
    items = [item for item in (cell if isinstance(cell, list) else [cell]) if not is_empty(item) and item != []]
    if cell == [] and name == "video":
        raise BadRow("its video is a list with no frames.")
    return [_video(item, cells) for item in ([items] if items and all(map(_is_still, items)) else items)]


def _video(value: Any, cells: Cells) -> VideoReference:
    """Return a reference to one video: a file, a folder of frames or a list of frames."""
    if cut := next(filter(_CUTS.fullmatch, cells.unread()), None):
        raise refusal(f"its video has a {cut}, and a video is shown whole", cut, "Cut the clip into a file of its own")
    if not isinstance(value, list) and not _is_still(value):
        source = _source(value)
        is_file = isinstance(source, bytes) or is_video_name(source)  # a file has its own frame rate, unlike a folder
        return VideoReference(source, rate=1.0 if is_file else _rate(cells))
    frames = tuple(map(_source, value if isinstance(value, list) else [value]))
    return VideoReference(frames[0], frames=frames, rate=_rate(cells))


def _source(item: Any) -> str | bytes:
    """Return a video or a frame as a path, a URL or bytes."""
    try:
        return image_of(item)
    except BadRow as problem:
        raise BadRow(str(problem).replace("an image", "a video", 1)) from problem


def _rate(cells: Cells) -> float:
    """Return the frame rate that the record gives for a list or a folder of frames. The default is 1 a second."""
    name = cells.filled(_RATES)
    if name is None:
        return 1.0
    with suppress(ValueError):
        rate = float(str(cells.take(name)))
        if 0.001 <= rate <= 10_000:
            return rate
    raise BadRow(f"its {name} must be a number of frames a second, from 0.001 to 10,000.")


def _is_still(item: Any) -> bool:
    """Return whether an item is a still image. A GIF is not one, because it may be animated."""
    source = "" if isinstance(item, list) else _source(item)
    if isinstance(source, bytes):
        return suffix_of(source) not in (None, ".gif")
    if source.startswith("data:"):  # `image_of` calls any base64 an image
        return source.partition(",")[2].startswith(("/9j/", "iVBORw0KGgo")) or source.startswith("data:image/webp")
    return is_image_name(source) and ".gif" not in source[-5:].lower()


def _is_video(image: MediaReference) -> bool:
    """Return whether a reference that was read as an image really names a video.

    A column such as `file_name`, or one that --image-column names, may contain clips.
    """
    if isinstance(image, VideoReference) or image.source is None:
        return False
    source = image.source
    if isinstance(source, bytes):
        return bool(video_suffix_of(source))
    return is_video_name(source) or source.startswith("data:video/")

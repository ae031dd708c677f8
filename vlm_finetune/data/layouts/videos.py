"""Reads a row's videos, and gives each its place in the text."""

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
from vlm_finetune.data.row import BadRow, ImageReference, Part, Row, Text, Turn, VideoReference
from vlm_finetune.utils.terminal import counted

VIDEO_PARTS = ("video", "video_url", "input_video")
TAG = "<video>"
# As with images, the line break that parts a tag from the text belongs to the tag.
_TAGS = re.compile(rf"\n{TAG}\s*$|{TAG}\n?")
_RATES = ("fps", "sample_fps", "frame_rate")
_CUTS = re.compile(r"(video|clip)_(start|end)|(start|end)_(time|frame|sec|seconds)")


def video_part(cells: Cells) -> VideoReference:
    """Without a source, it takes the next of the row's."""
    value = cells.take(cells.filled((*VIDEO_PARTS, "url", "path", "source", "value", "frames")))
    return _video(value, cells) if value else VideoReference()


def place_videos(turns: list[Turn], cells: Cells, after_text: bool, place_images: Callable[[list[Turn]], Row]) -> Row:
    """While `place_images` does its own work, each video is a tag in the text."""
    own = [part for turn in turns for part in turn.parts if isinstance(part, VideoReference)]
    if any(isinstance(part, VideoReference) for turn in turns if turn.role == "assistant" for part in turn.parts):
        raise BadRow("an answer holds a video. Move it to a user turn.")
    row = place_images(list(map(_with_tags, turns)) if own else turns)
    is_wanted = cells.settings.image_column != ""
    # Beside an image, a `video_path` only says where the image came from.
    column = videos_in(cells, cells.filled(VIDEOS[:2] if own or row.references else VIDEOS)) if is_wanted else []
    asking = [turn for turn in row.turns if turn.role != "assistant"]
    # Without a video, <video> is more often HTML.
    is_ignored = not {*VIDEOS}.isdisjoint(chosen_names(cells.settings.ignore_keys))
    is_announced = not is_ignored and any(turn.text.startswith(f"{TAG}\n") for turn in asking)
    if own or column or cells.first(VIDEOS[:2]) or is_announced:
        tags = sum(turn.text.count(TAG) for turn in asking)
        row = _placed(row, _in_order(own, column, tags), tags, after_text)
    return row.resolved(lambda each: _video(each.source, cells) if _is_video(each) else each)


def _with_tags(turn: Turn) -> Turn:
    def is_video(part: Part) -> bool:
        return isinstance(part, VideoReference)

    repeats_parts = 0 < turn.text.count(TAG) == sum(map(is_video, turn.parts))  # some tools write both
    parts = (
        Text(_TAGS.sub("", each.text)) if repeats_parts and isinstance(each, Text) else each for each in turn.parts
    )
    return replace(turn, parts=tuple(Text(TAG) if is_video(part) else part for part in parts))


def _in_order(own: list[VideoReference], column: list[VideoReference], tags: int) -> list[VideoReference]:
    if own and all(part.source for part in own) and len(column) in (0, len(own)):
        videos = own  # a column beside them repeats them
    else:
        rest = iter(column)
        videos = [*filter(None, (part if part.source else next(rest, None) for part in own)), *rest]
    if tags and tags != len(videos):
        found = f"it has {counted(len(videos), 'video')}, and its text has {counted(tags, 'video tag')}"
        raise BadRow(f"{found}. Write one {TAG} for each video.")
    return videos


def _placed(row: Row, videos: list[VideoReference], tags: int, after_text: bool) -> Row:
    turns, rest = list(row.turns), iter(videos)
    if not tags:
        first = next(number for number, turn in enumerate(turns) if turn.role == "user")
        parts = turns[first].parts
        turns[first] = replace(turns[first], parts=(*parts, *videos) if after_text else (*videos, *parts))
    for number, turn in enumerate(turns):
        if turn.role != "assistant" and TAG in turn.text:
            turns[number] = replace(turn, parts=tuple(each for part in turn.parts for each in _split(part, rest)))
    return replace(row, turns=tuple(turns))


def _split(part: Part, videos: Iterator[VideoReference]) -> list[Part]:
    if not isinstance(part, Text) or TAG not in part.text:
        return [part]
    first, *others = map(Text, _TAGS.split(part.text))
    return [each for each in [first, *(p for text in others for p in (next(videos), text))] if each != Text("")]


def videos_in(cells: Cells, name: str | None) -> list[VideoReference]:
    """A list of images is the frames of one clip."""
    cell = unpacked(cells.take(name), name or "", opening=r"""["'{\[]""")
    items = [item for item in (cell if isinstance(cell, list) else [cell]) if not is_empty(item) and item != []]
    if cell == [] and name == "video":
        raise BadRow("its video is a list with no frames.")
    return [_video(item, cells) for item in ([items] if items and all(map(_is_still, items)) else items)]


def _video(value: Any, cells: Cells) -> VideoReference:
    if cut := next(filter(_CUTS.fullmatch, cells.unread()), None):
        raise refusal(f"its video has a {cut}, and a video is shown whole", cut, "Cut the clip into a file of its own")
    if not isinstance(value, list) and not _is_still(value):
        source = _source(value)
        is_file = isinstance(source, bytes) or is_video_name(source)  # and has a rate of its own, unlike a folder
        return VideoReference(source, rate=1.0 if is_file else _rate(cells))
    frames = tuple(map(_source, value if isinstance(value, list) else [value]))
    return VideoReference(frames[0], frames=frames, rate=_rate(cells))


def _source(item: Any) -> str | bytes:
    try:
        return image_of(item)
    except BadRow as problem:
        raise BadRow(str(problem).replace("an image", "a video", 1)) from problem


def _rate(cells: Cells) -> float:
    if (name := cells.filled(_RATES)) is None:
        return 1.0
    with suppress(ValueError):
        if 0.001 <= (rate := float(str(cells.take(name)))) <= 10_000:
            return rate
    raise BadRow(f"its {name} must be a number of frames a second, from 0.001 to 10,000.")


def _is_still(item: Any) -> bool:
    """A GIF moves."""
    source = "" if isinstance(item, list) else _source(item)
    if isinstance(source, bytes):
        return suffix_of(source) not in (None, ".gif")
    if source.startswith("data:"):  # `image_of` calls any base64 an image
        return source.partition(",")[2].startswith(("/9j/", "iVBORw0KGgo")) or source.startswith("data:image/webp")
    return is_image_name(source) and ".gif" not in source[-5:].lower()


def _is_video(image: ImageReference) -> bool:
    """A column such as `file_name`, or one that --image-column names, may hold clips."""
    if isinstance(image, VideoReference) or image.source is None:
        return False
    source = image.source
    return (
        bool(video_suffix_of(source))
        if isinstance(source, bytes)
        else is_video_name(source) or "data:video/" in source[:11]
    )

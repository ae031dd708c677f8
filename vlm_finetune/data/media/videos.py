"""The one way a video file is read: its frames are chosen from their times, and only those are decoded."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from heapq import heappop, heappush
from itertools import dropwhile, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from PIL import Image

from vlm_finetune.data.row import BadRow, VideoFile
from vlm_finetune.utils.errors import first_line
from vlm_finetune.utils.files import fingerprint
from vlm_finetune.utils.imports import require

MAX_FILE_BYTES = 4 * 10**9
MAX_SECONDS = 2 * 3600
MAX_FRAMES = 1_000_000
MAX_PIXELS = 8192 * 4320
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".flv", ".ogv")
# Not all that FFmpeg opens: a playlist would make it read other files, or the network.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,gif"
_SEEK_MARGIN = 2  # seconds; some containers seek by decoding time, which is a little before a frame's own


def is_video_name(text: str) -> bool:
    """Of a path or a URL."""
    return text[:2000].strip().lower().partition("?")[0].rstrip().endswith(VIDEO_SUFFIXES)


def video_suffix_of(content: bytes) -> str | None:
    """The usual ending of a file that starts like this, or None where it is no video."""
    if content[4:8] == b"ftyp" and not content[8:12].startswith((b"he", b"mif", b"msf", b"avi")):  # those are photos
        return ".mp4"
    return ".mkv" if content.startswith(b"\x1a\x45\xdf\xa3") else ".avi" if content[8:12] == b"AVI " else None


def evenly_spaced(starts: Sequence[int], end: int, most: int) -> list[tuple[int, int]]:
    """For moments from the first frame to the last: the number of the frame on screen, and the time. One is the middle.

    At a variable rate, a frame that stays on screen is taken again, as it would be at a constant rate.
    """
    gap, count = _usual_gap(starts) or end - starts[0], min(most, len(starts))
    span = max(starts[-1], end - gap) - starts[0]
    chosen = []
    for share in [Fraction(number, count - 1) for number in range(count)] if count > 1 else [Fraction(1, 2)]:
        moment = starts[0] + share * span
        frame = bisect_right(starts, moment + Fraction(gap, 2)) - 1
        chosen.append((frame, starts[frame] if moment - starts[frame] <= gap else round(moment)))
    return chosen


def inspect_video(path: Path, most_frames: int) -> VideoFile:
    """Identify a clip and choose its frames. Only the first is decoded, for its size."""
    with _opened(path) as (container, stream):
        unit, modified = stream.time_base, path.stat().st_mtime_ns
        starts, keyframes, end = _timeline(container, stream, path)
        chosen = evenly_spaced(starts, end, most_frames)
        places = tuple((keyframes[max(bisect_right(keyframes, starts[n]) - 1, 0)], starts[n]) for n, _ in chosen)
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    (first,) = _decoded(path, [(keyframes[0], starts[0])])
    times = tuple(float((time - starts[0]) * unit) for _, time in chosen)
    digest, seconds = fingerprint(content, times), float((end - starts[0]) * unit)
    return VideoFile(str(path), digest, *first.size, times=times, seconds=seconds, places=places, modified=modified)


def decode_video(clip: VideoFile) -> list[Image.Image]:
    """The chosen frames, upright and in 8-bit RGB."""
    frames = _decoded(path := Path(clip.path), clip.places)
    if path.stat().st_mtime_ns != clip.modified:
        raise BadRow(f"the video {path} changed after the data was read. Start the run again.")
    return frames


def _usual_gap(starts: Sequence[int]) -> int:
    return median_low([later - earlier for earlier, later in pairwise(starts)] or [0])


def _timeline(container: Any, stream: Any, path: Path) -> tuple[list[int], list[int], int]:
    """When each frame starts, when each keyframe does, and when the last frame ends. Nothing is decoded."""
    declared = (container.duration or 0) / 1e6
    starts, keyframes, last_length, packets, reached = set(), [], 0, 0, 0.0
    for packet in container.demux():
        if packet.size and packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index and packet.size:
            packets += 1
            if packet.is_corrupt:
                raise _damaged(path, "part of a frame is missing")
            if packet.is_keyframe and packet.pts is not None:
                keyframes.append(packet.pts)
            if keyframes and packet.pts is not None and packet.pts >= keyframes[0] and not packet.is_discard:
                starts.add(packet.pts)
                last_length = packet.duration
        if max(declared, reached - (container.start_time or 0) / 1e6) > MAX_SECONDS or packets > MAX_FRAMES:
            limit = f"{MAX_SECONDS // 3600} hours and {MAX_FRAMES:,} frames"
            raise BadRow(f"the video {path} is over the limit of {limit}. Cut it into clips.")
    if not starts:
        raise BadRow(f"the video {path} has no frames.")
    if packets < len(stream.index_entries) or declared - reached > max(0.05 * declared, 0.5):
        raise _damaged(path, f"it ends after {reached:.1f} of its {declared:.1f} seconds")
    ordered = sorted(starts)
    keyframes = sorted(keyframes[:1] if _has_no_order(container, stream) else keyframes)
    return ordered, keyframes, ordered[-1] + (last_length or _usual_gap(ordered) or 1)


def _has_no_order(container: Any, stream: Any) -> bool:
    """AVI keeps no display times, so where frames are reordered, they have to be counted from the first."""
    return bool(container.format.name == "avi" and stream.codec_context.has_b_frames)


def _decoded(path: Path, places: Sequence[tuple[int, int]]) -> list[Image.Image]:
    """A frame needs those from its keyframe on. All others are passed over."""
    pictures: dict[int, Image.Image] = {}
    with _opened(path) as (container, stream):
        margin, reached, frames = int(_SEEK_MARGIN / stream.time_base), stream.start_time or 0, None
        for keyframe, start in dict.fromkeys(places):
            if frames is None or keyframe - margin > reached:
                if keyframe - margin > reached:
                    container.seek(keyframe - margin, stream=stream)
                frames = _frames_from(keyframe, container, stream)
            frame = next((each for each in frames if each.is_corrupt or (each.pts or 0) >= start), None)
            if frame is None or frame.is_corrupt:
                raise _damaged(path, f"its frame at {float(start * stream.time_base):.1f} seconds does not decode")
            pictures[start], reached = _upright(frame, stream), start
    return [pictures[start] for _, start in places]


def _frames_from(keyframe: int, container: Any, stream: Any) -> Iterator[Any]:
    counts, waiting = _has_no_order(container, stream), list[int]()
    for packet in dropwhile(lambda each: each.pts != keyframe, container.demux(stream)):
        if packet.pts is None or packet.pts >= keyframe:  # an earlier one leans on frames that were passed over
            if counts and packet.pts is not None:
                heappush(waiting, packet.pts)
            for frame in packet.decode():
                if waiting:
                    frame.pts = heappop(waiting)
                yield frame


def _upright(frame: Any, stream: Any) -> Image.Image:
    """As a player shows it: with square pixels, and turned or mirrored as the file says."""
    from av.video.reformatter import VideoReformatter  # the one that frames share has threads, and hangs after a fork

    width = max(round(frame.width * min(stream.sample_aspect_ratio or 1, 4)), 1)
    image = Image.fromarray(VideoReformatter().reformat(frame, width, frame.height, "rgb24", threads=1).to_ndarray())
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    across, across_to_down, _, down_to_across, down = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(across_to_down) > abs(across):
        image, across, down = image.transpose(Image.Transpose.TRANSPOSE), down_to_across, across_to_down
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if across < 0 else image
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if down < 0 else image


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    if not os.path.isfile(path):  # noqa: PTH113  Path's raises for a name that is too long.
        raise BadRow(f"the video {path} does not exist. Mend the path, or pass --image-root.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadRow(f"the video {path} is over the limit of {MAX_FILE_BYTES // 10**9} GB. Cut it into clips.")
    av = require("av", "video", "Reading a video")
    options = {"format_whitelist": _CONTAINERS, "fflags": "+genpts"}
    try:
        with av.open(f"file:{path}", container_options=options, metadata_errors="ignore") as container:
            moving = (each for each in container.streams.video if not each.disposition.value & 0x400)  # no cover art
            if (stream := next(moving, None)) is None:
                raise BadRow(f"the video {path} has no frames.")
            if stream.codec_context is None:
                raise _damaged(path, "its codec is unknown")
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise BadRow(f"the video {path} is over the limit of {MAX_PIXELS:,} pixels a frame. Scale it down.")
            stream.codec_context.thread_count = 1  # the scan and the loader have a process on each core
            yield container, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise _damaged(path, getattr(error, "strerror", None) or first_line(error)) from error


def _damaged(path: Path, cause: str) -> BadRow:
    return BadRow(f"the video {path} is damaged, or in no known format: {cause}. Save it again as MP4.")

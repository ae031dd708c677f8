"""Reads video files with PyAV. Frames are chosen by their timestamps, and only those frames are decoded."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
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
# FFmpeg opens more formats than these, but a playlist would make it read other files or the network.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,gif"
_SEEK_MARGIN = 2  # seconds; some containers seek by decoding time, which is a little before the display time
_HDR_TRANSFERS = (16, 18)  # FFmpeg's numbers for PQ and HLG
_COVER_ART = 0x400  # FFmpeg's AV_DISPOSITION_ATTACHED_PIC


def is_video_name(text: str) -> bool:
    """Return whether a path or a URL ends in a video's suffix, apart from a query."""
    return text[:2000].strip().lower().partition("?")[0].rstrip().endswith(VIDEO_SUFFIXES)


def video_suffix_of(content: bytes) -> str | None:
    """Return the usual suffix of a file that starts with these bytes, or None if it is not a video."""
    if content[4:8] == b"ftyp" and not content[8:12].startswith((b"he", b"mif", b"msf", b"avi")):  # not HEIC or AVIF
        return ".mp4"
    if content.startswith(b"\x1a\x45\xdf\xa3"):
        return ".mkv"
    return ".avi" if content[8:12] == b"AVI " else None


def evenly_spaced(starts: Sequence[int], end: int, most: int) -> list[tuple[int, int]]:
    """Choose up to `most` frames at even times, and return each one's number and time.

    The times run from the first frame to the last. If only one frame is chosen, it is the middle one. At a variable
    frame rate, a frame that stays on screen is chosen again, as it would be at a constant rate.

    Args:
        starts: The time at which each frame starts, in order.
        end: The time at which the last frame ends.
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
    """Identify a clip and choose its frames. Only the first frame is decoded, to learn the size."""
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
    """Decode the chosen frames of a video file, as upright 8-bit RGB."""
    path = Path(clip.path)
    frames = _decoded(path, clip.places)
    if path.stat().st_mtime_ns != clip.modified:
        raise BadRow(f"the video {path} changed after the data was read. Start the run again.")
    return frames


def _usual_gap(starts: Sequence[int]) -> int:
    """Return the median time between two frames, or 0 if there is only one frame."""
    return median_low([later - earlier for earlier, later in pairwise(starts)] or [0])


def _timeline(container: Any, stream: Any, path: Path) -> tuple[list[int], list[int], int]:
    """Return the start time of each frame, that of each keyframe, and the end time of the last frame.

    The times are in the stream's time base. Nothing is decoded. Raise BadRow if the video is too long or cut short.
    """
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
    keyframes = sorted(keyframes[:1] if _lacks_display_times(container, stream) else keyframes)
    return ordered, keyframes, ordered[-1] + (last_length or _usual_gap(ordered) or 1)


def _lacks_display_times(container: Any, stream: Any) -> bool:
    """Return whether the display times of the frames must be found by counting from the first frame.

    That is so for AVI with B-frames: the frames are stored out of order, and AVI records no display times.
    """
    return bool(container.format.name == "avi" and stream.codec_context.has_b_frames)


def _decoded(path: Path, timestamps: Sequence[tuple[int, int]]) -> list[Image.Image]:
    """Decode the frames at these pairs of a keyframe's time and a frame's time.

    A frame needs only the packets from its keyframe on, so all others are skipped.
    """
    pictures: dict[int, Image.Image] = {}
    with _opened(path) as (container, stream):
        margin, reached, frames = int(_SEEK_MARGIN / stream.time_base), stream.start_time or 0, None
        for keyframe, start in dict.fromkeys(timestamps):
            if frames is None or keyframe - margin > reached:
                if keyframe - margin > reached:
                    container.seek(keyframe - margin, stream=stream)
                frames = _frames_from(keyframe, container, stream)
            frame = next((decoded for decoded in frames if decoded.is_corrupt or (decoded.pts or 0) >= start), None)
            if frame is None or frame.is_corrupt:
                raise _damaged(path, f"its frame at {float(start * stream.time_base):.1f} seconds does not decode")
            pictures[start], reached = _upright(frame, stream), start
    return [pictures[start] for _, start in timestamps]


def _frames_from(keyframe: int, container: Any, stream: Any) -> Iterator[Any]:
    """Yield the decoded frames in display order, starting at the keyframe with this timestamp."""
    counts_frames, waiting = _lacks_display_times(container, stream), list[int]()
    for packet in dropwhile(lambda candidate: candidate.pts != keyframe, container.demux(stream)):
        if packet.pts is None or packet.pts >= keyframe:  # an earlier packet depends on frames that were skipped
            if counts_frames and packet.pts is not None:
                heappush(waiting, packet.pts)
            for frame in packet.decode():
                if waiting:
                    frame.pts = heappop(waiting)
                yield frame


@lru_cache(maxsize=4)
def _tone_mapping(width: int, height: int, pixel_format: str) -> Any:
    """Return FFmpeg's filters that turn HDR frames into sRGB. They take seconds to set up, so they are kept."""
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(width=width, height=height, format=pixel_format, time_base=Fraction(1, 1000))
    to_srgb = graph.add("scale", "out_transfer=iec61966-2-1:out_primaries=bt709:threads=1")
    graph.link_nodes(source, to_srgb, graph.add("format", "rgb24"), graph.add("buffersink")).configure()
    return graph


def _upright(frame: Any, stream: Any) -> Image.Image:
    """Return a frame as a player shows it: in sRGB, with square pixels, and rotated or mirrored as the file says."""
    from av.video.reformatter import VideoReformatter  # PyAV's shared reformatter has threads, and hangs after a fork

    width = max(round(frame.width * min(stream.sample_aspect_ratio or 1, 4)), 1)
    shown = frame
    if frame.color_trc in _HDR_TRANSFERS:
        graph = _tone_mapping(frame.width, frame.height, frame.format.name)
        graph.push(frame)
        shown = graph.pull()
    image = Image.fromarray(VideoReformatter().reformat(shown, width, frame.height, "rgb24", threads=1).to_ndarray())
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    across, across_to_down, _, down_to_across, down = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(across_to_down) > abs(across):
        image, across, down = image.transpose(Image.Transpose.TRANSPOSE), down_to_across, across_to_down
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if across < 0 else image
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if down < 0 else image


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """Open a video file, and give its container and its video stream. Raise BadRow if it cannot be read."""
    if not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for a name that is too long.
        raise BadRow(f"the video {path} does not exist. Fix the path, or pass --image-root.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadRow(f"the video {path} is over the limit of {MAX_FILE_BYTES // 10**9} GB. Cut it into clips.")
    av = require("av", "video", "Reading a video")
    options = {"format_whitelist": _CONTAINERS, "fflags": "+genpts"}
    try:
        with av.open(f"file:{path}", container_options=options, metadata_errors="ignore") as container:
            streams = [stream for stream in container.streams.video if not stream.disposition.value & _COVER_ART]
            stream = streams[0] if streams else None
            if stream is None:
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
    """Return the error for a video that cannot be read."""
    return BadRow(f"the video {path} is damaged, or in no known format: {cause}. Save it again as MP4.")

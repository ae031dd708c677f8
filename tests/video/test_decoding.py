"""Which frames are taken of a file, at which times, and which files are refused."""

import multiprocessing
import os
import sys
import wave
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.support.clips import all_frames, write_clip
from vlm_finetune.data.media import videos
from vlm_finetune.data.media.videos import decode_video, evenly_spaced, inspect_video
from vlm_finetune.data.row import BadRow
from vlm_finetune.utils.errors import UserError

KINDS = [
    *(("mp4", "libx264"), ("mov", "libx264"), ("mkv", "libx264"), ("mts", "libx264"), ("flv", "libx264")),
    *(("avi", "libx264"), ("avi", "mpeg4"), ("webm", "libvpx"), ("mpg", "mpeg2video"), ("wmv", "wmv2"), ("gif", "gif")),
]


@pytest.mark.parametrize(("suffix", "codec"), KINDS)
def test_chosen_frames_are_those_of_a_whole_decoding(tmp_path, suffix, codec):
    path = write_clip(tmp_path / f"a clip: 1.{suffix}", frames=298, rate=25, size=(32, 32), codec=codec)
    clip, numbers = inspect_video(path, 4), [0, 99, 198, 297]
    assert clip.times == pytest.approx([number / 25 for number in numbers])
    assert clip.seconds == pytest.approx(298 / 25)
    assert np.array_equal(np.stack(decode_video(clip)), all_frames(path)[numbers])


def test_only_the_frames_that_are_needed_are_decoded(tmp_path, monkeypatch):
    clip = inspect_video(write_clip(tmp_path / "a.mp4", 600, 10, size=(32, 32)), 3)
    frames_from, seen = videos._frames_from, []  # noqa: SLF001
    monkeypatch.setattr(videos, "_frames_from", lambda *each: (seen.append(own) or own for own in frames_from(*each)))
    decode_video(clip)
    assert 3 <= len(seen) <= 3 * 12


def test_a_forked_worker_decodes_after_its_parent_has(tmp_path):
    all_frames(path := write_clip(tmp_path / "a.mp4", size=(256, 256)))
    frames = decode_video(clip := inspect_video(path, 2))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(decode_video, [clip]).get(timeout=60) == frames


def test_even_spacing_at_a_constant_rate():
    rng = np.random.RandomState(0)
    for count, most in rng.randint(2, 60, (200, 2)).tolist():
        starts = [round(number * 1001 / 30) for number in range(count + 1)]  # as Matroska rounds them
        numbers, times = zip(*evenly_spaced(starts[:-1], starts[-1], most), strict=True)
        assert np.abs(numbers - np.linspace(0, count - 1, min(count, most))).max() < 0.55
        assert len(set(numbers)) == len(numbers) and list(times) == [starts[number] for number in numbers]
    assert evenly_spaced(range(9), 9, 1) == [(4, 4)] and evenly_spaced([5], 6, 8) == [(0, 5)]


def test_variable_rate_is_sampled_by_time(tmp_path):
    path = write_clip(tmp_path / "a.mp4", rate=10, ticks=[0, *range(80, 101)])  # the first frame stays for 8 seconds
    clip = inspect_video(path, 6)
    assert clip.times == (0, 2, 4, 6, 8, 10)
    assert np.array_equal(np.stack(decode_video(clip)), all_frames(path)[[0, 0, 0, 0, 1, 21]])


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_rotation_is_applied(tmp_path, degrees, mirrored):
    path = write_clip(
        tmp_path / "a.mp4", 2, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = np.rot90(all_frames(path), degrees // 90, axes=(1, 2))[:, :, :: -1 if mirrored else 1]
    clip = inspect_video(path, 2)
    assert (clip.height, clip.width) == expected.shape[1:3]
    assert np.array_equal(np.stack(decode_video(clip)), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {"movflags": "frag_keyframe+empty_moov"}), ("a.mkv", {"live": "1"}), ("a.avi", {}), ("a.mts", {})],
)
def test_recordings_with_dropped_frames_are_whole(tmp_path, name, options):
    ticks, codec = [0, 1, 2, 5, 6, 9, 10, 11, 12], "mjpeg" if name == "a.avi" else "libx264"
    clip = inspect_video(path := write_clip(tmp_path / name, ticks=ticks, codec=codec, **options), 3)
    assert clip.times == (0, 1.5, 3)
    assert np.array_equal(np.stack(decode_video(clip)), all_frames(path)[[0, 4, 8]])


def test_frames_that_an_edit_hides_are_left_out_and_sound_may_run_on(tmp_path):
    whole = write_clip(tmp_path / "whole.mp4", 25)
    with av.open(str(whole)) as source, av.open(str(path := tmp_path / "trimmed.mp4"), "w") as trimmed:
        video, sound = trimmed.add_stream_from_template(source.streams[0]), trimmed.add_stream("aac", 8000)
        for packet in (each for each in source.demux() if each.size):  # without its first second, as phones trim
            packet.pts, packet.dts = (time - packet.time_base.denominator for time in (packet.pts, packet.dts))
            packet.stream = video
            trimmed.mux(packet)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 80_000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        trimmed.mux([*sound.encode(silence), *sound.encode()])
    clip = inspect_video(path, 3)
    assert (clip.times, clip.seconds) == ((0, 2.5, 5), 5.25)
    assert np.array_equal(np.stack(decode_video(clip)), all_frames(whole)[[4, 14, 24]])


def test_wide_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert decode_video(inspect_video(write_clip(tmp_path / "a.mp4", 2, prepare=widen), 2))[0].size == (96, 48)


@pytest.mark.parametrize("name", ["a.mp4", "streamed.mp4", "a.mkv", "a.avi"])
def test_clip_that_is_cut_short_is_damaged(tmp_path, name):
    path = write_clip(tmp_path / name, 60, **{"movflags": "faststart"} if name == "streamed.mp4" else {})
    path.write_bytes((content := path.read_bytes())[: len(content) * 2 // 3])
    with pytest.raises(BadRow, match=f"{name} is damaged"):
        decode_video(inspect_video(path, 4))


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_damage_inside_a_frame_is_not_painted_over(tmp_path, codec):
    content = bytearray((path := write_clip(tmp_path / "a.mp4", 24, size=(256, 256), codec=codec)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1000] = bytes(1000)
    path.write_bytes(content)
    with pytest.raises(BadRow, match="is damaged"):
        decode_video(inspect_video(path, 24))


def test_files_with_no_frames(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
    write_clip(tmp_path / "real.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    (tmp_path / "zero.mp4").touch()
    write_clip(tmp_path / "empty.mp4", 0)
    causes = {"a.wav": "no known format", "list.mp4": "no known format", "zero.mp4": "damaged"}
    for name, cause in (causes | {"empty.mp4": "has no frames", "gone.mp4": "does not exist"}).items():
        with pytest.raises(BadRow, match=cause):
            inspect_video(tmp_path / name, 4)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(BadRow, match="limit of 2 hours"):
        inspect_video(write_clip(tmp_path / "long.mkv", rate=1, ticks=[0, 1, 7300]), 4)
    os.truncate(write_clip(tmp_path / "large.mp4"), videos.MAX_FILE_BYTES + 1)
    with pytest.raises(BadRow, match="limit of 4 GB"):
        inspect_video(tmp_path / "large.mp4", 4)
    monkeypatch.setattr(videos, "MAX_PIXELS", 3000)
    with pytest.raises(BadRow, match="limit of 3,000 pixels"):
        inspect_video(write_clip(tmp_path / "wide.mp4"), 4)


def test_identity_is_the_content_and_the_chosen_frames(tmp_path):
    clip = inspect_video(path := write_clip(tmp_path / "a.mp4"), 4)
    (tmp_path / "copy.mp4").write_bytes(path.read_bytes())
    assert inspect_video(tmp_path / "copy.mp4", 4).digest == clip.digest != inspect_video(path, 3).digest
    assert inspect_video(write_clip(path, seed=1), 4).digest != clip.digest
    with pytest.raises(BadRow, match="changed after the data was read"):
        decode_video(clip)


def test_missing_decoder_is_named(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=r"pip install '\.\[video\]'"):
        inspect_video(path, 4)

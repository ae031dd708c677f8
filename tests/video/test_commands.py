"""Clips through check, train, evaluate and predict."""

import json

import numpy as np
import pytest

import vlm_finetune as vf
from tests.support.clips import all_frames, frame_image, write_clip
from tests.support.data import read_jsonl, write_jsonl
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune.commands.check.page import seen_pictures
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.videos import inspect_video
from vlm_finetune.models.spec import load_spec


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    names = [write_clip(folder / f"{seed}.mp4", 9, 1, seed).name for seed in range(2)]
    rows = [{"video": name, "question": asked, "answer": name[0]} for name in names for asked in ("one", "two")]
    return write_jsonl(folder / "rows.jsonl", rows)


@pytest.mark.parametrize(("name", "encoded"), [("qwen2_5_vl", 2), ("idefics3", 6)])
def test_train_evaluate_and_predict(model_of, clips, tmp_path, capsys, name, encoded):
    run, flags = tmp_path / "run", ["--video-frames", 3, "--epochs", 2, "--max-image-tokens", 4]
    assert run_here(*train_flags(model_of(name), clips, run, *flags)) == 0
    assert "--video VIDEO" in capsys.readouterr().out
    assert [step["images_encoded"] for step in read_jsonl(run / "metrics.jsonl")] == [encoded, 0]
    assert run_here(*train_flags(model_of(name), clips, run, *flags[2:], "--resume")) == 2
    assert "--video-frames was 3" in capsys.readouterr().err

    report = vf.evaluate(run, dataset=clips, max_new_tokens=5)
    assert "data:image/jpeg" in report.path.with_suffix(".html").read_text()
    predictor, clip = vf.Predictor(run, max_new_tokens=5), clips.with_name("0.mp4")
    answers = predictor.predict(clips)
    assert answers == [each["tuned"] for each in report.answers] and answers[0] != answers[2]
    assert predictor("one", video=clip) == predictor("one", video=clip.read_bytes()) == answers[0]
    assert predictor("one", video=[frame_image(0), frame_image(1)]) != predictor("one")
    capsys.readouterr()
    assert run_here("predict", run, "--video", clip, "--prompt", "one", "--max-new-tokens", 5) == 0
    assert capsys.readouterr().out == answers[0] + "\n"
    assert run_here("predict", run, "--video", clips, "--prompt", "one") == 2
    assert "in no known format" in capsys.readouterr().err


def test_check_shows_the_times_and_names_damaged_clips(model_of, clips, tmp_path, capsys):
    content = bytearray((path := write_clip(tmp_path / "bad.mp4", 24, size=(256, 256))).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1000] = bytes(1000)
    path.write_bytes(content)
    rows = [{"video": str(each), "question": "Q", "answer": "A"} for each in (clips.with_name("0.mp4"), path)]
    flags = ["check", "--model", model_of("smolvlm"), "--video-frames", 3, "--dataset"]
    assert run_here(*flags, write_jsonl(tmp_path / "rows.jsonl", rows)) == 2
    assert "rows.jsonl:2: the video" in "".join(capsys.readouterr())
    boxed = {"video": rows[0]["video"], "objects": [{"label": "x", "xyxy": [1, 1, 9, 9]}]}
    assert run_here(*flags, write_jsonl(tmp_path / "boxed.jsonl", [boxed])) == 2
    assert "it has a box on a video" in "".join(capsys.readouterr())
    assert run_here(*flags, clips) == 0
    assert "[video at 0.0, 4.0, 8.0 s: " in capsys.readouterr().out
    assert run_here(*flags, clips, "--json") == 0
    sample = json.loads(capsys.readouterr().out)["rows"][0]
    assert "three frames from a 0:00:09" in sample["rendered"] and "Frame from 00:04:" in sample["rendered"]
    assert sample["images"][0]["times"] == [0, 4, 8]


@pytest.mark.parametrize(("name", "size"), [("smolvlm", (32, 32)), ("qwen3_vl", (64, 32))])
def test_check_has_the_frames_as_the_model_gets_them(model_of, tmp_path, name, size):
    encoder, path = RowEncoder(load_spec(make_settings(model_of(name), "").model)), tmp_path / "a.mp4"
    pictures = seen_pictures(inspect_video(write_clip(path, 4, size=size), 4), encoder)
    assert np.array_equal(np.stack(pictures), all_frames(path))


def test_pairs_about_a_clip_have_the_plain_loss(model_of, clips, tmp_path):
    pairs = [{"video": str(clips.with_name("0.mp4")), "question": "Q", "chosen": "one", "rejected": "two"}]
    options = {"model": str(model_of("qwen3_vl")), "objective": "dpo", "epochs": 2, "lr": 0.01, "precision": "fp32"}
    fast, plain = (vf.train(dataset=pairs, **options, plain=on, output_dir=tmp_path / str(on)) for on in (False, True))
    assert "shared_prefix" in fast.summary["fast_path"]
    assert fast.metrics[1]["loss"] == pytest.approx(plain.metrics[1]["loss"], rel=1e-4) != fast.metrics[0]["loss"]

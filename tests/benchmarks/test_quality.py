"""The benchmarks of quality print the scores that were measured, and their rival learns. No time is asserted."""

import json

import pytest
import torch
from PIL import Image

from benchmarks import logistic_regression, quality, time_to_score
from tests.support.data import write_jsonl

COLOURS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}


@pytest.fixture
def task(tmp_path):
    """Plain colours, which any features tell apart. Half of the rows are red."""
    folder = tmp_path / "suite/eurosat_landuse"
    folder.mkdir(parents=True)
    rows = []
    for number, name in enumerate(["red", "green", "red", "blue"] * 3):
        Image.new("RGB", (32, 32), tuple(value + number for value in COLOURS[name])).save(folder / f"{number}.png")
        rows.append({"image": f"{number}.png", "question": "What colour is this?", "answer": name})
    write_jsonl(folder / "train.jsonl", rows[:8])
    write_jsonl(folder / "test.jsonl", rows[8:])
    return folder


def table_in(printed):
    header, _, *lines = (line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("| "))
    return [dict(zip(header, line, strict=False)) for line in lines]


def test_the_rival_uses_a_small_feature_beside_a_large_one_that_is_noise():
    torch.manual_seed(0)
    classes = torch.arange(80) % 2
    features = torch.stack([classes * 1e-3, torch.randn(80) * 1e3], dim=1)
    labels = [("no", "yes")[number] for number in classes]
    assert logistic_regression.classify(features[:40], labels[:40], features[40:]) == labels[40:]


@pytest.mark.slow
def test_the_suite_prints_the_scores_of_the_run_and_its_rivals(task, tiny_model, tmp_path, capsys):
    quality.main([str(task.parent), f"--output-dir={tmp_path / 'runs'}", f"--model={tiny_model}", "--max-steps=2"])
    (line,) = table_in(capsys.readouterr().out)
    (report,) = (tmp_path / "runs" / task.name).glob("evaluation*.json")
    assert line["Tuned"] == f"{json.loads(report.read_text())['scores']['exact_match']['tuned']:.1%}"
    assert (line["Constant"], line["Logistic regression"]) == ("50.0%", "100.0%")
    assert "no_better_than_constant" in line["Findings"]


@pytest.mark.slow
def test_the_time_to_a_score_stops_at_the_first_run_that_reaches_it(task, tiny_model, capsys):
    """A random model answers nothing right after three steps of TRL, so our first run is as good."""
    time_to_score.main([str(task), f"--model={tiny_model}", "--steps", "2", "4"])
    lines = table_in(capsys.readouterr().out)
    assert [line["Run"] for line in lines] == ["TRL, 3 epochs", "Ours, 2 steps", "TRL with our settings, 2 steps"]
    assert lines[0]["Share of TRL's time"] == "1.00"

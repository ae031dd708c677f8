"""`evaluate` warns when the run's dataset has another digest than the run recorded."""

import shutil

import pytest
from PIL import Image

from tests.support.data import draw, write_jsonl
from tests.support.runs import run_here, train_flags
from vlm_finetune.commands.evaluate.rows import rows_to_score
from vlm_finetune.runs.saved_run import SavedRun

WARNING = "differ from those that"


def save_pages(path, *colours):
    first, *others = (Image.new("RGB", (32, 32), colour) for colour in colours)
    first.save(path, save_all=True, append_images=others)


@pytest.mark.parametrize("recorded_in", ["split.json", "checkpoint"])
def test_it_warns_only_when_the_rows_differ(tiny_model, tmp_path, capsys, recorded_in):
    save_pages(tmp_path / "a.tif", "red")
    images = ["a.tif", *(draw(tmp_path / f"{seed}.png", seed).name for seed in range(3))]
    rows = [{"image": image, "answer": "red"} for image in images]
    dataset, run = str(write_jsonl(tmp_path / "rows.jsonl", rows)), tmp_path / "run"
    flags = ["--max-steps", 1, "--plain", "--prompt", "Which?"]
    if recorded_in == "split.json":
        flags += ["--val-fraction", 0.25, "--set", "evaluation.scores=false"]
    assert run_here(*train_flags(tiny_model, dataset, run, *flags)) == 0
    if recorded_in == "split.json":
        shutil.rmtree(run / "checkpoints")

    def warns(name=None if recorded_in == "split.json" else dataset, **given):
        capsys.readouterr()
        rows_to_score(SavedRun.open(run, given), name)
        return WARNING in " ".join(capsys.readouterr().err.split())

    assert not warns()
    assert not warns(dataset, prompt="What?")
    assert not warns(str(write_jsonl(tmp_path / "other.jsonl", rows[:2])))
    save_pages(tmp_path / "a.tif", "red", "blue")
    assert warns()
    assert warns(dataset)

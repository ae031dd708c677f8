"""`evaluate` on a run that read its data in another way."""

import json

import pytest
from PIL import Image

from tests.support.data import chat, draw, write_jsonl
from tests.support.families import save_tiny_causal
from tests.support.runs import run_here, train_flags
from vlm_finetune.commands.evaluate.rows import rows_to_score
from vlm_finetune.runs.saved_run import SavedRun


def pages(folder):
    first, *others = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    first.save(folder / "a.tif", save_all=True, append_images=others)
    return write_jsonl(folder / "rows.jsonl", [{"image": "a.tif", "question": "Which?", "answer": "red"}])


def yolo(folder):
    draw(folder / "yolo/a.png", 0).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")
    return folder / "yolo"


def thoughts(folder):
    return write_jsonl(folder / "rows.jsonl", [chat("one", "<think>two</think>red", "one", "no"), chat("one", "no")])


@pytest.mark.parametrize(
    ("write", "flag", "value"),
    [(pages, "page", "1"), (yolo, "folder-layout", "captions"), (thoughts, "ignore-keys", "think")],
)
def test_the_flag_that_gives_its_rows_is_named(tiny_model, tmp_path, capsys, write, flag, value):
    model = save_tiny_causal(tmp_path / "model", "llama", "qwen3") if write is thoughts else tiny_model
    rows, run = str(write(tmp_path)), tmp_path / "run"
    flags = ["--max-steps", 1, "--plain", "--prompt", "Which?", "--skip-bad-rows"]
    assert run_here(*train_flags(model, rows, run, *flags)) == 0

    def said(**given):
        capsys.readouterr()
        rows_to_score(SavedRun.open(run, given), rows)
        return " ".join(capsys.readouterr().err.split())

    assert said() == ""
    recipe = json.loads((run / "recipe.json").read_text())
    del recipe["data"]["page"]  # as it was before that setting
    (run / "recipe.json").write_text(json.dumps(recipe))
    assert said().endswith(f"For its rows, pass --{flag} {value}.")
    assert said(**{flag.replace("-", "_"): value}) == ""

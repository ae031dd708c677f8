"""Exports of the families that the slower tests leave out, and runs from before a family was in the table."""

import json
import shutil

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.families.test_every_family import IMAGE_ROWS
from tests.support.data import write_jsonl
from tests.support.families import BUILDERS, UNLIKE
from tests.support.runs import assert_same_run, run_here, train_flags
from tests.support.stock import FRAMES, Stock
from vlm_finetune.runs.saved_run import SavedRun


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in UNLIKE])
def test_an_export_has_the_loss_of_its_adapter(model_of, folder, name):
    rows, run, merged = IMAGE_ROWS[:1], folder / "run", folder / "merged"
    flags = train_flags(model_of(name), write_jsonl(folder / "rows.jsonl", rows), run, "--max-steps", 1, "--plain")
    assert run_here(*flags, "--disable-ckpt") == run_here("export", run, "--output", merged) == 0
    stock = Stock(model_of(name), run / "adapter", FRAMES[name], folder)
    expected = stock.backward(rows)
    stock.model, stock.processor = (
        each.from_pretrained(merged) for each in (AutoModelForImageTextToText, AutoProcessor)
    )
    assert stock.backward(rows) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("name", "more"), [("internvl", []), ("qwen3_vl_moe", ["--train-vision"])])
def test_a_run_from_before_its_family_was_listed_goes_on_as_it_began(model_of, folder, capsys, name, more):
    """It had no budget, and in Qwen's tower LoRA had other targets."""
    rows, whole, run = write_jsonl(folder / "rows.jsonl", IMAGE_ROWS[:4]), folder / "whole", folder / "run"

    def flags(output):
        limits = "--max-steps", 2, "--save-every", 1, "--max-image-tokens", 4
        return train_flags(model_of(name), rows, output, *limits, "--plain", *more)

    assert run_here(*flags(whole), "--set", "model.family_table=1") == 0
    shutil.copytree(whole, run, ignore=shutil.ignore_patterns("step-00000002", "adapter", "summary.json"))
    recipe = json.loads((run / "recipe.json").read_text())
    del recipe["model"]["family_table"]
    recipe["format_version"] = 2
    (run / "recipe.json").write_text(json.dumps(recipe))
    encoder = SavedRun.open(run, {"checkpoint": "1"}).encoder
    assert encoder.image_tokens.most_per_image() > 4
    assert encoder.boxes.name == {"internvl": "plain", "qwen3_vl_moe": "qwen3"}[name]

    capsys.readouterr()
    assert run_here(*flags(run), "--resume") == 0
    assert f"from before {name} had an image budget" in capsys.readouterr().out
    assert_same_run(run, whole)
    assert SavedRun.open(run, {}).settings.model.family_table == 1

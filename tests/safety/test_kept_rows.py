"""A run on rows from Python outlives its cache."""

import shutil

import pytest
from PIL import Image

import vlm_finetune as vf
from tests.support.runs import column, run_here
from vlm_finetune.data.sources.memory import as_dataset


def rows_of(*colours):
    return [{"image": Image.new("RGB", (32, 32), colour), "question": "Which?", "answer": colour} for colour in colours]


def test_a_moved_run_is_evaluated_and_resumed_without_its_cache(tiny_model, tmp_path):
    cache, run = tmp_path / "cache", tmp_path / "moved"
    as_dataset(rows_of("black"), str(cache))  # other rows in the cache, which must stay out of the run
    keywords = {"model": tiny_model, "accelerator": "cpu", "precision": "fp32", "plain": True, "gbs": 3}
    data = {"dataset": rows_of("red", "green"), "eval_dataset": rows_of("blue"), "mix": [rows_of("white")]}
    vf.train(**data, **keywords, max_steps=1, cache_dir=cache, output_dir=tmp_path / "run")
    shutil.rmtree(cache)
    (tmp_path / "run").rename(run)

    assert len(list(run.glob("rows/images/*"))) == 4
    [answer] = vf.evaluate(run, max_new_tokens=2).answers
    assert Image.open(answer["image"]).getpixel((0, 0)) == (0, 0, 255)
    assert run_here("--recipe", run / "recipe.json", "--resume", "--max-steps", 2) == 0
    assert column(run, "rows") == [3, 3]


def test_rows_that_are_gone_ask_to_be_given_again(tiny_model, tmp_path):
    dataset = as_dataset(rows_of("red"), str(tmp_path / "cache"))
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(vf.UserError, match="Pass the same rows again"):
        vf.train(dataset, model=tiny_model, output_dir=tmp_path / "run")

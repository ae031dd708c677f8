"""Rules choose the batch size, the length, the warm-up and the rate. A run records them, and keeps them on resume."""

import json
import shutil

import pytest
from lightning import Trainer
from PIL import Image

from tests.support.data import write_jsonl
from tests.support.runs import assert_same_run, column, make_settings, run_here
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.config.defaults import chosen_defaults
from vlm_finetune.config.recipe import build_settings, saved_settings
from vlm_finetune.config.recipe.resolving import resolve_recipe

PATHS = ["data.gbs", "trainer.max_epochs", "optimizer.lr", "schedule.warmup_fraction"]


def values_of(settings):
    return settings.data.gbs, settings.trainer.max_epochs, settings.optimizer.lr, settings.schedule.warmup_fraction


@pytest.mark.parametrize(
    ("rows", "width", "given", "expected"),
    [
        (1, 32, {}, (4, 6, 1e-3, 0.1)),
        (240, 576, {}, (4, 6, 1e-3, 0.1)),
        (600, 2048, {}, (8, 5, 5.3e-4, 0.1)),
        (100_000, 8192, {}, (16, 3, 2.7e-4, 0.1)),
        (240, 576, {"trainer__devices": 8}, (8, 6, 1e-3, 0.1)),
        (240, 576, {"data__gbs": 1}, (None, 3, 1e-3, 0.1)),
        (240, 576, {"trainer__max_steps": 9, "schedule__warmup_steps": 0}, (4, None, 1e-3, None)),
        (240, 576, {"optimizer__lr": 1e-4}, (4, 6, None, 0)),
        (240, 576, {"lora__alpha": 128}, (4, 6, 2.5e-4, 0.1)),
        (240, 576, {"lora__extra": {"use_rslora": True}}, (4, 6, 2e-4, 0)),
        (240, 576, {"optimizer__name": "lion_8bit"}, (4, 6, 2e-4, 0)),
        (240, 576, {"optimizer__factory": print}, (4, 6, None, 0)),
        (240, 576, {"model__full": True}, (4, 6, 2e-5, 0)),
        (240, 576, {"objective__name": "dpo"}, (16, 3, 2e-5, 0)),
    ],
)
def test_the_rules(rows, width, given, expected):
    chosen = chosen_defaults(make_settings("model", "rows", **given), rows, width, is_broad=False)
    assert tuple(map(chosen.get, PATHS)) == expected


@pytest.mark.parametrize(
    ("rows", "questions", "expected"),
    [
        (240, 1, (4, 6, 1e-3, 0.1)),
        (240, 64, (4, 6, 1e-3, 0.1)),
        (240, 65, (8, 3, 2e-4, 0)),
        (600, 4, (8, 5, 1e-3, 0.1)),
        (600, 100, (16, 3, 2e-4, 0)),
        (600, 600, (16, 3, 2e-4, 0)),
    ],
)
def test_rows_with_many_different_questions_are_trained_gently(tiny_model, tmp_path, rows, questions, expected):
    """The rows are sorted by their question, so the first ones alone would not show how many questions there are."""
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    asked = [{"image": "a.png", "question": f"Is it {n * questions // rows}?", "answer": str(n)} for n in range(rows)]
    data = FinetuneDataModule(make_settings(tiny_model, write_jsonl(tmp_path / "rows.jsonl", asked)))
    data.fill_defaults()
    assert values_of(data.settings) == expected


@pytest.fixture(scope="module")
def command(tiny_model, dataset):
    return ["--model", tiny_model, "--dataset", dataset, "--accelerator", "cpu", "--precision", "fp32", "--plain"]


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults") / "run"
    assert run_here(*command, "--output-dir", folder, "--save-every", 20) == 0
    return folder


def interrupted_copy(run, folder):
    """Return a copy of the run, as a kill soon after its first checkpoint would have left it."""
    shutil.copytree(run, folder)
    shutil.rmtree(max((folder / "checkpoints").glob("step*")))
    shutil.rmtree(folder / "adapter")
    (folder / "summary.json").unlink()
    return folder


def test_a_run_trains_with_the_chosen_values_and_records_them(run):
    saved = saved_settings(run / "recipe.json")
    assert values_of(saved) == (4, 6, 1e-3, 0.1)
    assert saved.chosen_by_rule == dict(zip(PATHS, values_of(saved), strict=True))
    assert column(run, "rows") == [4, 4, 4, 1] * 6
    assert column(run, "lr")[:5] == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3, 1e-3 * 20 / 21])


def test_the_plan_shows_the_chosen_values(command, capsys):
    assert run_here("check", *command, "--epochs", 5) == 0
    plan = " ".join(capsys.readouterr().out.split())
    assert "20 of 4 rows, 5 epoch(s), learning rate 0.001, after a warm-up of 2 steps" in plan
    assert "Chosen --gbs=4 --lr=0.001 --schedule.warmup_fraction=0.1," in plan


def test_a_resumed_run_keeps_its_values_when_the_rules_change(command, run, tmp_path, monkeypatch):
    for name, value in {"SMALLEST_BATCH": 2, "MOST_EPOCHS": 9, "BEST_LORA_RATE": 1, "WARMUP_FRACTION": 0.9}.items():
        monkeypatch.setattr(f"vlm_finetune.config.defaults.{name}", value)
    copy = interrupted_copy(run, tmp_path / "run")
    assert run_here(*command, "--output-dir", copy, "--resume") == 0
    assert_same_run(copy, run)
    assert sorted(saved_settings(copy / "recipe.json").chosen_by_rule) == sorted(PATHS)


def test_a_run_from_before_the_rules_resumes_with_the_constants(command, tmp_path):
    """The changelog's flags give the old defaults. The recipe is then rewritten as format 3 saved it."""
    whole, old_defaults = tmp_path / "whole", ["--gbs", 16, "--epochs", 3, "--lr", 2e-4]
    assert run_here(*command, *old_defaults, "--output-dir", whole, "--save-every", 2) == 0
    assert column(whole, "lr") == pytest.approx([2e-4, 2e-4 * 2 / 3, 2e-4 / 3])
    copy = interrupted_copy(whole, tmp_path / "run")
    recipe = json.loads((copy / "recipe.json").read_text()) | {"format_version": 3}
    del recipe["chosen_by_rule"]
    recipe["optimizer"]["lr"] = recipe["trainer"]["max_epochs"] = None
    (copy / "recipe.json").write_text(json.dumps(recipe))
    assert run_here(*command, "--output-dir", copy, "--resume") == 0
    assert_same_run(copy, whole)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"--seed": 1}, (4, 6, 1e-3, 0.1)),
        ({"--full": True}, (None, None, None, None)),
        ({"--dataset": "other.jsonl"}, (None, None, None, None)),
        ({"--resume": True, "--dataset": "moved.jsonl"}, (4, 6, 1e-3, 0.1)),
        ({"--resume": True, "--max-steps": 500}, (4, None, 1e-3, 0.1)),
    ],
)
def test_a_saved_recipe_chooses_again_only_what_its_new_flags_change(run, flags, expected):
    assert values_of(build_settings(resolve_recipe(str(run / "recipe.json"), flags, []))) == expected


def test_a_value_that_was_edited_in_a_saved_recipe_is_not_chosen_again(run, tmp_path):
    recipe = json.loads((run / "recipe.json").read_text())
    recipe["optimizer"]["lr"] = 3e-5
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    on_other_rows = resolve_recipe(str(tmp_path / "recipe.json"), {"--dataset": "other.jsonl"}, [])
    assert values_of(build_settings(on_other_rows)) == (None, None, 3e-5, None)


def test_a_trainer_of_ones_own_gets_the_rules_and_its_settings_stay_open(tiny_model, dataset, tmp_path):
    settings = make_settings(tiny_model, dataset, fast__plain=True)
    module = FinetuneModule(settings)
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module, FinetuneDataModule(settings))
    assert (trainer.global_step, trainer.optimizers[0].param_groups[0]["initial_lr"]) == (4, 1e-3)
    assert values_of(settings) == (None, None, None, None)

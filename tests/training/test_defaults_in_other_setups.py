"""The rules for the defaults with an edited recipe, and with a schedule or a Trainer of the user's own."""

import json

import pytest
import torch
from lightning import Trainer

from tests.support.runs import make_settings, run_here
from vlm_finetune import FinetuneDataModule, FinetuneModule, UserError
from vlm_finetune.config.defaults import chosen_defaults
from vlm_finetune.config.recipe import build_settings, to_json
from vlm_finetune.config.recipe.resolving import resolve_recipe
from vlm_finetune.runs.checkpoint_io import STATE_KEY

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}


@pytest.mark.parametrize("schedule", [{"schedule__factory": print}, {"nemo__schedule": "CosineAnnealing"}])
def test_no_warm_up_is_chosen_for_a_schedule_that_would_ignore_it(schedule):
    chosen = chosen_defaults(make_settings("model", "rows", **schedule), 240, 576, is_broad=False)
    assert list(chosen) == ["data.gbs", "trainer.max_epochs", "optimizer.lr"]


@pytest.fixture
def recipe(tiny_model, dataset):
    """A recipe as a run saves it, in which the rules have chosen the batch size and the epochs."""
    flags = {"--model": str(tiny_model), "--dataset": str(dataset), "--gbs": 4, "--epochs": 6, "--accelerator": "cpu"}
    return to_json(resolve_recipe(None, flags, [])) | {"chosen_by_rule": {"data.gbs": 4, "trainer.max_epochs": 6}}


def test_a_batch_size_from_the_flags_of_transformers_counts_as_the_users(recipe, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    flags = {"--per_device_train_batch_size": 2, "--gradient_accumulation_steps": 3}
    settings = build_settings(resolve_recipe(str(tmp_path / "recipe.json"), flags, []))
    assert (settings.data.gbs, settings.chosen_by_rule) == (6, {"trainer.max_epochs": 6})


def test_a_chosen_value_can_be_cleared_in_the_file(recipe, tmp_path, capsys):
    recipe["trainer"] |= {"max_epochs": None, "max_steps": 7}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    assert run_here("check", "--recipe", tmp_path / "recipe.json") == 0
    assert "Chosen --gbs=4 --lr=0.001 " in " ".join(capsys.readouterr().out.split())


def test_each_device_of_ones_own_trainer_gets_a_row(tiny_model, dataset):
    data = FinetuneDataModule(make_settings(tiny_model, dataset))
    data.trainer = Trainer(devices=3, num_nodes=2, strategy="ddp", max_epochs=1, **QUIET)  # it starts no process
    assert data.sampler.batch_size == 6


def test_ones_own_trainer_does_not_resume_with_other_defaults(tiny_model, dataset, tmp_path):
    def fit(steps, checkpoint=None, **given):
        settings, trainer = (
            make_settings(tiny_model, dataset, fast__plain=True, **given),
            Trainer(max_steps=steps, **QUIET),
        )
        trainer.fit(FinetuneModule(settings), FinetuneDataModule(settings), ckpt_path=checkpoint)
        return trainer

    new, old, constants = tmp_path / "new.ckpt", tmp_path / "old.ckpt", {"data__gbs": 16, "optimizer__lr": 2e-4}
    fit(1).save_checkpoint(new)
    assert fit(2, new).global_step == 2

    fit(1, **constants).save_checkpoint(old)
    with pytest.raises(UserError, match=r"Set settings.data.gbs = 16\."):
        fit(2, old)
    checkpoint = torch.load(old)
    del checkpoint[STATE_KEY]["gbs"]  # as it was saved before the rules
    torch.save(checkpoint, old)
    with pytest.raises(UserError, match=r"Set settings.data.gbs = 16 and settings.optimizer.lr = 0.0002\."):
        fit(2, old)
    assert fit(2, old, **constants).global_step == 2

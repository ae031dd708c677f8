"""A run of release 0.1 keeps the defaults that it began with. That release wrote the fixture: never regenerate it."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.runs import assert_same_run, run_here
from vlm_finetune.config.migrations import RECIPE_VERSION, upgrade_best_score
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.utils.ownership import own_files

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = FIXTURES / "format_2/finished"
"""Four steps of DPO at the default rate, on text rows that share prompts. Only the checkpoint of step 2 is kept."""
ITS_COMMAND = (
    "--model ./model --dataset pairs.jsonl --image-column= --objective dpo --val-fraction 0.3 --gbs 4 --max-steps 4 "
    "--patience 9 --accelerator cpu --precision fp32 --set lora.rank=2 --set trainer.val_check_interval=1 --plain "
    "--output-dir finished"
)


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format_2", tmp_path / "copy")
    shutil.copytree(FIXTURES / "format_1/model", tmp_path / "copy/model")
    monkeypatch.chdir(tmp_path / "copy")
    return Path("finished")


@pytest.mark.parametrize("command", [ITS_COMMAND, "--recipe finished/recipe.json"], ids=["flags", "recipe"])
def test_it_resumes_with_its_own_rate_split_and_result(old_run, command):
    (old_run / "adapter/NOTES.md").write_text("mine")
    assert run_here(*command.split(), "--resume") == 0
    assert_same_run(old_run, RELEASED)
    assert json.loads((old_run / "recipe.json").read_text())["format_version"] == RECIPE_VERSION
    saved = saved_settings(old_run / "recipe.json")
    assert (saved.learning_rate, saved.data.split_version, saved.wants_best_weights) == (2e-4, 1, False)
    assert (old_run / "adapter/NOTES.md").read_text() == "mine"
    assert "NOTES.md" not in own_files(old_run / "adapter")
    assert not list(old_run.glob("adapter/*.safetensors.edited"))


def test_a_new_run_of_the_same_command_gets_todays_defaults(old_run):
    assert run_here(*ITS_COMMAND.split(), "--max-steps", 1, "--output-dir", "new") == 0
    saved = saved_settings(Path("new/recipe.json"))
    assert (saved.learning_rate, saved.data.split_version, saved.wants_best_weights) == (2e-5, 2, True)


@pytest.mark.parametrize(
    ("score", "state", "best"),
    [
        ("val_map50", {}, -math.inf),
        ("val_loss", {}, 0.5),
        ("val_map50", {"loss_at_best": 1}, 0.5),
        ("val_cer", {"loss_at_best": 1}, math.inf),
        ("val_cer", {"loss_at_best": 1, "scores_version": 3}, 0.5),
    ],
)
def test_a_best_score_under_an_older_definition_is_not_compared(score, state, best):
    recorder, patience = {"best": {"step": 2, score: 0.5}} | state, {"best_score": torch.tensor(0.5), "wait_count": 1}
    upgrade_best_score(recorder, [patience])
    assert recorder.get("best_is_outdated", False) == math.isinf(best)
    assert (patience["best_score"].item(), patience["wait_count"]) == (best, 1)

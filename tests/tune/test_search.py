"""Whole searches on a tiny model: what they try, what they leave, and how they end."""

import json
import signal
from unittest.mock import Mock

import fiddle as fdl
import pytest
import torch
import wandb
from lightning import Callback

import vlm_finetune as vf
from tests.support.browser import assert_fits_a_phone
from tests.support.data import read_jsonl
from tests.support.runs import assert_same_run, own_cache, run_here, run_process, snapshot
from tests.support.tuning import task_of
from tests.support.wandb_log import of_kind, offline_wandb, read_records
from vlm_finetune.commands.tune import search
from vlm_finetune.commands.tune.space import EPOCHS, IMAGE_TOKENS, RATE, VISION
from vlm_finetune.config.defaults import WARMUP_FRACTION
from vlm_finetune.engine import setup, shared_base


def words_of(keywords):
    return [word for name, value in keywords.items() for word in ("--" + name.replace("_", "-"), value)]


def record_of(folder):
    return json.loads((folder / "tune.json").read_bytes())


def weights_in(folder):
    return {path.relative_to(folder).parts[0] for path in folder.rglob("*.safetensors")}


def counted_calls(monkeypatch, module, name):
    """What each call of the function has returned."""
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


@pytest.fixture(scope="module")
def searched(keywords, tmp_path_factory):
    """A search that holds out its own rows, with the numbers of its loads and of its start-up comparisons."""
    folder = tmp_path_factory.mktemp("searched")
    (folder / "notes.txt").write_text("mine")
    with own_cache(tmp_path_factory), pytest.MonkeyPatch.context() as monkeypatch:
        loads = counted_calls(monkeypatch, shared_base, "load_training_base")
        comparisons = counted_calls(monkeypatch, setup, "verified")
        assert run_here("tune", *words_of(keywords), "--output-dir", folder, "--epochs", 3, "--trials", 6) == 0
    return folder, len(loads), len(comparisons)


def test_it_starts_from_the_defaults_and_searches_only_what_is_not_fixed(searched):
    record = record_of(searched[0])
    trials = record["trials"]
    assert record["searched"] == [RATE, VISION]  # a budget of 64 tokens already shrinks none of these images
    assert (trials[0]["origin"], trials[-1]["origin"]) == ("the defaults", "the sampler")
    assert len({json.dumps(trial["settings"]) for trial in trials}) == 6
    assert {(trial["settings"][EPOCHS], trial["settings"][IMAGE_TOKENS]) for trial in trials} == {(3, 64)}
    assert (record["ranked_by"], record["validation_rows"]) == ("exact_match", 2)
    for trial in trials:
        last = read_jsonl(searched[0] / trial["folder"] / "metrics.jsonl")[-1]
        assert (trial["score"], trial["loss"]) == (last["val_exact_match"], last["val_loss"])
        assert trial["seconds"] > 0
    finished = [trial for trial in trials if trial["state"] == "finished"]
    assert record["best"] == min(finished, key=lambda trial: (-trial["score"], trial["loss"]))["number"]


def test_the_first_trial_is_the_run_that_train_makes_with_no_flags(searched, keywords, tmp_path):
    alone = vf.train(**keywords, epochs=3, val_fraction=0.2, output_dir=tmp_path)
    assert record_of(searched[0])["trials"][0]["loss"] == alone.summary["val_loss"]
    assert task_of(keywords, str(tmp_path / "recipe.json")).space.searched == [RATE, VISION]  # a rule chose its rate


def test_trials_share_the_model_the_comparison_and_the_features(searched):
    folder, loads, comparisons = searched
    seen = set()
    for trial in record_of(folder)["trials"]:
        encoded = sum(line["images_encoded"] for line in read_jsonl(folder / trial["folder"] / "metrics.jsonl"))
        assert encoded == (0 if trial["settings"][VISION] in seen else 8)
        seen.add(trial["settings"][VISION])
    assert loads == 1
    assert comparisons == len(seen) + 1  # the run on all rows generates no answers, and so compares other things


def test_the_result_is_what_train_makes_of_the_best_settings_on_all_rows(searched, keywords, tmp_path):
    folder, record = searched[0], record_of(searched[0])
    assert record["retraining"]["state"] == "finished"
    best = record["trials"][record["best"] - 1]["settings"] | {"schedule.warmup_fraction": WARMUP_FRACTION}
    assert_same_run(folder, vf.train(**keywords, set=best, output_dir=tmp_path).folder, tolerance=0)
    assert weights_in(folder) == {"adapter", "checkpoints"}
    assert (folder / "notes.txt").read_text() == "mine"


def test_other_commands_open_the_result_which_names_no_trial(searched, keywords, tmp_path):
    folder = searched[0]
    for path, content in snapshot(folder).items():
        if not path.relative_to(folder).parts[0].startswith(("trials", "tune.")):
            assert b"trials/" not in content, path
    assert vf.export(folder, tmp_path / "merged").differing_rows == []
    vf.train(**keywords, init_from=folder, max_steps=1, output_dir=tmp_path / "next")
    assert run_here("--recipe", folder / "recipe.json", "--resume", "--epochs", 4) == 0
    assert vf.Run(folder).summary["steps"] == 12


def test_the_page_shows_each_trial_and_the_caveat_and_keeps_text_as_text(searched, classes, tab):
    tab.goto((searched[0] / "tune.html").as_uri())
    assert tab.locator("svg circle").count() == 6
    assert tab.locator("tr").count() == 1 + 6 + 1
    assert "likely too good" in tab.inner_text(".warning")
    assert str(classes) in tab.inner_text("dl")
    assert tab.locator("img").count() == 0
    assert_fits_a_phone(tab)


@pytest.mark.parametrize(
    "fixed",
    [{"model.train_vision_layers": 1}, {"lora.init_lora_weights": "pissa"}, {"model.full": True}],
    ids=["vision", "pissa", "full"],
)
def test_a_trial_leaves_the_shared_model_as_it_was(fixed, keywords, tmp_path, monkeypatch):
    loaded = counted_calls(monkeypatch, shared_base, "load_training_base")
    given = keywords | {"val_fraction": 0.2, "max_steps": 2, "train_connector": "model.full" not in fixed or None}
    run = vf.tune(**given, trials=2, set=fixed, output_dir=tmp_path / "search")
    stock = type(loaded[0]).from_pretrained(keywords["model"]).state_dict()
    assert len(loaded) == 1
    assert loaded[0].state_dict().keys() == stock.keys()
    assert all(torch.equal(value, stock[name]) for name, value in loaded[0].state_dict().items())
    warm_up = {"schedule.warmup_fraction": WARMUP_FRACTION if VISION in fixed else 0.0}
    alone = vf.train(**given, set=fixed | warm_up | run.trials[1]["settings"], output_dir=tmp_path / "alone")
    assert run.trials[1]["loss"] == alone.summary["val_loss"]


def test_with_the_users_rows_the_best_trial_is_left_and_later_scores_on_them_are_marked(
    keywords, classes, tmp_path, monkeypatch
):
    rows = [row | {"image": str(classes.parent / row["image"])} for row in read_jsonl(classes)]
    given = keywords | {"dataset": rows[:8], "eval_dataset": rows[8:], "max_steps": 2, "output_dir": tmp_path / "run"}
    with offline_wandb(monkeypatch, tmp_path):
        run = vf.tune(**given, trials=2, wandb_project="mine", wandb_artifact=True, monitor="loss")
    record = record_of(run.folder)
    assert (record["retraining"], record["ranked_by"]) == (None, "loss")
    assert run.summary["best"]["val_loss"] == min(trial["score"] for trial in run.trials)
    logs = [log for trial in run.trials for log in read_records(run.folder / trial["folder"])]
    assert {of_kind(log, "run")[0].run_group for log in logs} == {record["wandb_group"]}
    assert {of_kind(log, "run")[0].display_name for log in logs} == {"trial-1", "trial-2"}
    assert sum(len(of_kind(log, "artifact")) for log in logs) == 1
    without_wandb = {"wandb.project": None, "wandb.artifact": False}
    vf.train(recipe=run.folder / "recipe.json", resume=True, max_steps=3, set=without_wandb)
    assert "chose this run" in repr(vf.evaluate(run))


class Mishaps(Callback):
    """Makes the first trial diverge, and the third run out of memory."""

    def on_train_start(self, trainer, module):
        if module.settings.output_dir.endswith("1"):
            module.network.register_forward_hook(lambda _, __, loss: loss * torch.nan)
        if module.settings.output_dir.endswith("3"):
            torch.empty(2**60, dtype=torch.uint8)


def test_failed_trials_do_not_end_the_search(keywords, tmp_path):
    mishaps = {"trainer.callbacks": [fdl.Config(Mishaps)]}
    run = vf.tune(**keywords, val_fraction=0.2, max_steps=2, trials=4, set=mishaps, output_dir=tmp_path)
    assert [trial["state"] for trial in run.trials] == ["failed", "finished", "failed", "finished"]
    assert run.trials[1]["settings"][RATE] < run.trials[0]["settings"][RATE]
    assert run.trials[2]["problem"].startswith("Out of memory")


def test_a_failure_of_wandb_is_not_counted_against_a_trial(keywords, tmp_path, monkeypatch):
    given = keywords | {"val_fraction": 0.2, "max_steps": 1, "trials": 2, "output_dir": tmp_path / "run"}
    start = wandb.init

    def refusing_the_second(**arguments):
        if arguments["name"] == "trial-2":
            raise wandb.errors.CommError("no network")
        return start(**arguments)

    with offline_wandb(monkeypatch, tmp_path):
        with monkeypatch.context() as patch:
            patch.setattr(wandb, "init", refusing_the_second)
            with pytest.raises(vf.UserError, match="W&B cannot start"):
                vf.tune(**given, wandb_project="mine")
        run = vf.tune(**given, wandb_project="mine")
    assert [trial["state"] for trial in run.trials] == ["finished", "finished"]


def test_an_upload_that_was_cut_off_is_repeated_once(keywords, tmp_path, monkeypatch):
    upload = Mock(side_effect=[KeyboardInterrupt, "address"])
    monkeypatch.setattr(search, "upload", upload)
    monkeypatch.setattr(search, "prepare_repository", lambda hub: hub.repo)
    given = keywords | {"val_fraction": 0.2, "max_steps": 1, "trials": 1, "push_to_hub": "me/tuned"}
    with pytest.raises(KeyboardInterrupt):
        vf.tune(**given, output_dir=tmp_path)
    for _ in range(2):
        assert len(vf.tune(**given, output_dir=tmp_path).trials) == 1
    assert [call.args for call in upload.call_args_list] == [(tmp_path / "adapter", "me/tuned")] * 2


def test_a_budget_that_is_too_small_still_leaves_one_finished_run(keywords, tmp_path):
    run = vf.tune(**keywords, max_steps=2, minutes=1e-6, output_dir=tmp_path)
    assert [trial["state"] for trial in run.trials] == ["finished"]
    assert (run.summary["steps"], record_of(tmp_path)["retraining"]) == (2, None)


RECIPE = """
import os, fiddle, lightning, vlm_finetune

class Signal(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if module.settings.output_dir.endswith("2") and trainer.global_step == 3 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))

def recipe():
    config = vlm_finetune.default_recipe()
    config.trainer.callbacks = [fiddle.Config(Signal)]
    return config
"""


def test_it_continues_after_a_signal_or_a_kill_and_refuses_another_command(keywords, tmp_path, capsys, monkeypatch):
    (tmp_path / "recipe.py").write_text(RECIPE)
    words = ["tune", *words_of(keywords), "--recipe", tmp_path / "recipe.py", "--max-steps", 6, "--trials", 2]
    whole, stopped, killed = (tmp_path / name for name in ("whole", "stopped", "killed"))
    assert run_here(*words, "--output-dir", whole) == 0
    assert run_process(*words, "--output-dir", killed, SIGNAL="9").returncode == -signal.SIGKILL
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", "15")
        assert run_here(*words, "--output-dir", stopped) == 128 + signal.SIGTERM
    assert "To continue the search" in capsys.readouterr().err

    before = snapshot(killed)
    assert run_here(*words, "--output-dir", killed, "--seed", 1) == 2
    assert "seed was 0, and is now 1" in capsys.readouterr().err
    assert snapshot(killed) == before
    for folder in (killed, stopped):
        first = record_of(folder)["trials"][0]
        assert run_here(*words, "--output-dir", folder) == 0
        assert record_of(folder)["trials"][0] == first
        assert record_of(folder)["trials"][1]["loss"] == pytest.approx(record_of(whole)["trials"][1]["loss"])
        assert_same_run(folder, whole)
    before = snapshot(killed)
    assert run_here(*words, "--output-dir", killed, "--resume") == 0
    assert snapshot(killed) == before


@pytest.mark.parametrize("name", ["tune.json", "tune.html", "summary.json", "recipe.json"])
def test_it_replaces_no_file_of_the_users(name, keywords, tmp_path, capsys):
    (tmp_path / name).write_text('{"mine": true}')
    before = snapshot(tmp_path)
    assert run_here("tune", *words_of(keywords), "--output-dir", tmp_path) == 2
    assert "--output-dir" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"minutes": 0}, "--minutes"), ({"trials": 0}, "--trials"), ({"num_nodes": 2}, "one machine")],
)
def test_wrong_input_is_refused(wrong, message, keywords, tmp_path):
    with pytest.raises(vf.UserError, match=message):
        vf.tune(**keywords, **wrong, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_several_devices_give_the_trials_of_one(keywords, tmp_path):
    given = keywords | {"val_fraction": 0.2, "max_steps": 3, "trials": 2}
    alone = vf.tune(**given, output_dir=tmp_path / "alone")
    sharded = vf.tune(**given, strategy="fsdp2", devices=2, output_dir=tmp_path / "sharded")
    assert [trial["loss"] for trial in sharded.trials] == pytest.approx([t["loss"] for t in alone.trials], rel=1e-4)
    assert_same_run(sharded.folder, alone.folder)

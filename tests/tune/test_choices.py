"""The decisions of a search, on records whose scores and times are given."""

import signal
from dataclasses import replace

import pytest
from lightning.pytorch.callbacks import LambdaCallback

import vlm_finetune as vf
from tests.support.data import draw, write_jsonl
from tests.support.tuning import task_of
from vlm_finetune.commands.train.recorder import Stopped
from vlm_finetune.commands.train.run import TrialOptions
from vlm_finetune.commands.tune.choosing import expected_seconds, next_trial
from vlm_finetune.commands.tune.pruning import Pruning, lags_behind
from vlm_finetune.commands.tune.record import Check, Record, Trial
from vlm_finetune.commands.tune.report import conclusions
from vlm_finetune.commands.tune.space import EPOCHS, IMAGE_TOKENS, RATE, VISION
from vlm_finetune.commands.tune.trial import run_trial
from vlm_finetune.config.recipe.resolving import changed_recipe
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.files import read_object, write_json


def record_with(*trials, mode="max"):
    return Record("exact_match", mode, 2, [], 30, "", {}, trials=list(trials))


def finished(number, settings, score, loss=1.0, origin="", **more):
    return Trial(number, origin, settings, "", "finished", score, loss, **more)


@pytest.fixture(scope="module")
def task(keywords):
    return task_of(keywords)


def test_what_the_user_has_fixed_is_not_searched(task, keywords):
    assert task.space.searched == [RATE, EPOCHS, VISION]
    recipe = vf.default_recipe()
    recipe.optimizer.lr = 0.01
    fixed = task_of(keywords, recipe, max_steps=5, max_image_tokens=1024)  # 1024 is named, although it is the default
    assert fixed.space.searched == [VISION]
    assert fixed.space.start == {RATE: 0.01, EPOCHS: None, VISION: None, IMAGE_TOKENS: 1024}
    assert task_of(keywords, vision_lr=1e-4).space.values[VISION] == [0, 1]
    assert VISION not in task_of(keywords, full=True).space.searched


def tiled_model_and_rows(sides, keywords, tmp_path):
    """Keywords for a model whose tokens grow with the budget, and for square images with these sides."""
    model = tmp_path / "model"
    processor = read_object(keywords["model"] / "processor_config.json")
    processor["image_processor"]["size"] = {"longest_edge": 192}  # up to 6 x 6 tiles of 4 tokens
    model.mkdir()
    for path in keywords["model"].iterdir():
        (model / path.name).write_bytes(path.read_bytes())
    write_json(model / "processor_config.json", processor)
    images = [draw(tmp_path / f"{n}.png", n, (side, side)) for n, side in enumerate(sides)]
    rows = [{"image": str(image), "question": "?", "answer": "no"} for image in images]
    return keywords | {"model": model, "dataset": write_jsonl(tmp_path / "rows.jsonl", rows)}


@pytest.mark.parametrize(("side", "budgets"), [(32, [64]), (100, [64, 128]), (1000, [64, 128, 256])])
def test_the_image_budget_goes_no_higher_than_the_images_need(side, budgets, keywords, tmp_path):
    space = task_of(tiled_model_and_rows([side] * 5, keywords, tmp_path)).space
    assert (space.values[IMAGE_TOKENS], space.start[IMAGE_TOKENS]) == (budgets, budgets[-1])


@pytest.mark.parametrize(("length", "rows", "tried"), [(1000, 2, {64, 128}), (300, 1, {128})])
def test_all_trials_have_the_same_validation_rows_when_long_rows_are_skipped(length, rows, tried, keywords, tmp_path):
    given = tiled_model_and_rows([100] * 5, keywords, tmp_path) | {"lr": 1e-3, "epochs": 1, "train_vision_layers": 0}
    image = str(tmp_path / "0.png")
    both = [{"images": [image] * count, "question": "?", "answer": "no"} for count in (1, 3)]
    given |= {"eval_dataset": str(write_jsonl(tmp_path / "validation.jsonl", both)), "skip_bad_rows": True}
    task, record = task_of(given, max_length=length), record_with()
    while choice := next_trial(task, record, 100):
        record.trials.append(finished(len(record.trials) + 1, choice[1], 0.5, origin=choice[0], step_seconds=1))
    assert len(task.validation_digests) == rows
    assert {trial.settings[IMAGE_TOKENS] for trial in record.trials} == tried


def test_pairs_that_chose_a_run_are_recorded_as_its_own_image_budget_reads_them(keywords, tmp_path):
    given = tiled_model_and_rows([100] * 5, keywords, tmp_path)
    pair = {"question": "?", "chosen": "no", "rejected": "yes"}
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [pair | {"image": f"{n}.png"} for n in range(5)])
    given |= {"dataset": pairs, "objective": "dpo", "val_fraction": 0.2, "max_steps": 1}
    sources = read_object(vf.tune(**given, trials=1, output_dir=tmp_path / "run").folder / "sources.json")
    assert len(sources["chosen_on"]) == 1
    assert sources["chosen_on"] == sources["held_out"]


def test_there_is_no_run_on_all_rows_if_the_settings_need_validation_rows(task, keywords):
    recipe = vf.default_recipe()
    recipe.checkpoint.result = "last"
    assert task.retrains
    assert not task_of(keywords, recipe, monitor="exact_match").retrains
    assert not task_of(keywords, recipe, patience=2).retrains


def test_an_error_about_holding_rows_out_says_that_tune_wanted_it(keywords, tmp_path):
    with pytest.raises(vf.UserError, match=r"more than one row.*\ntune needs validation rows"):
        task_of(tiled_model_and_rows([32], keywords, tmp_path))


def test_the_lower_loss_breaks_a_tie_and_an_error_rate_is_best_when_low():
    trials = [finished(1, {}, 0.5, 0.1), finished(2, {}, 0.9, 0.7), finished(3, {}, 0.9, 0.6)]
    trials.append(replace(trials[0], number=4, score=1.0, state="pruned"))
    assert [trial.number for trial in record_with(*trials).ranking] == [3, 2, 1]
    assert record_with(*trials, mode="min").best.number == 1
    assert "lowest validation loss" in " ".join(conclusions(record_with(*trials)))
    assert "lowest validation loss" not in " ".join(conclusions(record_with(*trials, mode="min")))


def test_only_new_trials_that_fit_are_started(task):
    start, steps = task.space.start, task.steps(task.space.start)
    costs = {"steps": steps, "step_seconds": 10.0, "encoding_seconds": 50.0, "seconds": 10.0 * steps + 50 + 5}
    record = record_with(finished(1, start, 0.5, origin="the defaults", **costs))
    longer, connector = task.space.moved(start, {EPOCHS: 1}), start | {VISION: 0}
    assert expected_seconds(task, record, start) == 10 * steps + 5
    assert expected_seconds(task, record, longer) == 20 * steps + 5
    assert expected_seconds(task, record, connector) == 10 * steps + 50 + 5  # its features are not stored yet
    assert next_trial(task, record, 1) is None
    while choice := next_trial(task, record, 10 * steps + 5):
        record.trials.append(finished(len(record.trials) + 1, choice[1], 0.4, origin=choice[0], **costs))
    points = [tuple(trial.settings.values()) for trial in record.trials]
    assert len(set(points)) == len(points) > 4
    assert max(trial.settings[EPOCHS] for trial in record.trials) == start[EPOCHS]  # longer ones do not fit


def test_a_trial_lags_only_if_both_its_score_and_its_loss_do_at_the_same_part():
    curves = [[Check(1, 0.4, 1.0), Check(2, 0.8, 0.4)], [Check(1, 0.6, 0.8), Check(2, 0.9, 0.2)]]
    record = record_with(*(finished(n, {}, 0.9, checks=checks) for n, checks in enumerate(curves, 1)))
    assert lags_behind(Check(1, 0.45, 0.95), record)
    assert not lags_behind(Check(1, 0.55, 0.95), record)
    assert not lags_behind(Check(1, 0.45, 0.85), record)
    assert lags_behind(Check(2, 0.55, 0.85), record)
    assert not lags_behind(Check(1, 0.0, 9.0), record_with(record.trials[0]))  # one trial is too few to judge by
    assert lags_behind(Check(1, 0.55, 0.95), replace(record, mode="min"))


@pytest.mark.parametrize(("others", "deadline", "ending"), [(2, 1e12, ("pruned", 4)), (0, 0, ("out of time", 8))])
def test_a_trial_is_stopped_after_a_recorded_step(others, deadline, ending, keywords, tmp_path):
    task = task_of(keywords, max_steps=12)
    record = record_with(*(finished(n, {}, 1.0, checks=[Check(1, 1.0, 0.0)]) for n in range(others)))
    recipe = changed_recipe(task.recipe, task.trial_values(task.space.start) | {"output_dir": str(tmp_path)})
    trial, run = Trial(3, "", task.space.start, ""), RunFolder(tmp_path)
    run_trial(trial, run, recipe, TrialOptions([Pruning(record, deadline)], None, False), verbose=False)
    assert (trial.state, len(run.read_metrics())) == ending


def test_a_signal_during_the_validation_that_would_prune_a_trial_is_not_lost(keywords, tmp_path):
    task = task_of(keywords, max_steps=12)
    record = record_with(*(finished(n, {}, 1.0, checks=[Check(1, 1.0, 0.0)]) for n in range(2)))
    recipe = changed_recipe(task.recipe, task.trial_values(task.space.start) | {"output_dir": str(tmp_path)})
    sender = LambdaCallback(on_validation_end=lambda *_: signal.raise_signal(signal.SIGTERM))
    options = TrialOptions([sender, Pruning(record, 1e12)], None, False)
    with pytest.raises(Stopped, match="SIGTERM after step 5"):
        run_trial(Trial(3, "", task.space.start, ""), RunFolder(tmp_path), recipe, options, verbose=False)

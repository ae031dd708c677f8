"""The decisions of a search, on records whose scores and times are given."""

from dataclasses import replace

import pytest

import vlm_finetune as vf
from tests.support.data import draw, write_jsonl
from tests.support.tuning import task_of
from vlm_finetune.commands.train.run import TrialOptions
from vlm_finetune.commands.tune.choosing import expected_seconds, next_trial
from vlm_finetune.commands.tune.pruning import Pruning, lags_behind
from vlm_finetune.commands.tune.record import Check, Record, Trial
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


@pytest.mark.parametrize(("side", "budgets"), [(32, [64]), (100, [64, 128]), (1000, [64, 128, 256])])
def test_the_image_budget_goes_no_higher_than_the_images_need(side, budgets, keywords, tmp_path):
    model = tmp_path / "model"
    processor = read_object(keywords["model"] / "processor_config.json")
    processor["image_processor"]["size"] = {"longest_edge": 192}  # up to 6 x 6 tiles of 4 tokens
    model.mkdir()
    for path in keywords["model"].iterdir():
        (model / path.name).write_bytes(path.read_bytes())
    write_json(model / "processor_config.json", processor)
    rows = [
        {"image": str(draw(tmp_path / f"{n}.png", n, (side, side))), "question": "?", "answer": "no"} for n in range(5)
    ]
    space = task_of(keywords, model=model, dataset=write_jsonl(tmp_path / "rows.jsonl", rows)).space
    assert (space.values[IMAGE_TOKENS], space.start[IMAGE_TOKENS]) == (budgets, budgets[-1])


def test_the_lower_loss_breaks_a_tie_and_an_error_rate_is_best_when_low():
    trials = [finished(1, {}, 0.5, 0.1), finished(2, {}, 0.9, 0.7), finished(3, {}, 0.9, 0.6)]
    trials.append(replace(trials[0], number=4, score=1.0, state="pruned"))
    assert [trial.number for trial in record_with(*trials).ranking] == [3, 2, 1]
    assert record_with(*trials, mode="min").best.number == 1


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

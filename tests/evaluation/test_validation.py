"""Scores during training, the best checkpoint and the early stop."""

import csv
import json

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from tests.support.data import read_jsonl
from tests.support.ranks import train_on_ranks
from tests.support.runs import column, make_settings, run_here, train_flags
from tests.support.scoring import generated, row_with
from tests.support.steps import quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.data.linked_rows import batches_by_image
from vlm_finetune.training.callbacks.scoring import _validation_answer, scored_rows, wants_scores

SCORES = ("val_exact_match", "val_anls", "val_cer", "val_chrf")


@pytest.fixture(scope="module")
def flags(tiny_model, dataset):
    """Validated on what it trains on, so that answers come to differ in length and some are right."""
    more = ["--eval-dataset", dataset, "--lr", 0.01, "--max-image-tokens", 4, "--gbs", 13, "--max-steps", 14]
    more += ["--set", "trainer.val_check_interval=14", "--set", "evaluation.batch_size=6"]
    more += ["--set", "evaluation.max_new_tokens=8"]
    return lambda run, *own: train_flags(tiny_model, dataset, run, *more, *own)


@pytest.fixture(scope="module")
def scored(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("scored")
    assert run_here(*flags(run, "--val-scores")) == 0
    return run


def test_scores_are_those_of_evaluate_and_leave_training_as_it_was(scored, flags, tmp_path):
    assert run_here("evaluate", scored, "--output", tmp_path / "scores.json") == 0
    scores = json.loads((tmp_path / "scores.json").read_text())["scores"]
    assert [column(scored, name)[-1] for name in SCORES] == pytest.approx([scores[n[4:]]["tuned"] for n in SCORES])
    assert 0 < scores["exact_match"]["tuned"] < 1
    assert run_here(*flags(tmp_path / "run")) == 0
    assert (column(tmp_path / "run", "loss"), column(tmp_path / "run", "val_cer")) == (column(scored, "loss"), [])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "deepspeed"])
def test_ranks_with_unequal_shares_give_the_same_scores(scored, flags, tmp_path, strategy):
    more = ["--val-scores", "--strategy", strategy, "--set", "evaluation.compare=true", "--patience", 9]
    output = train_on_ranks(2, *flags(tmp_path, *more), timeout=120)
    settings = saved_settings(tmp_path / "recipe.json")
    assert len(batches_by_image(scored_rows(FinetuneDataModule(settings).splits[1], settings), 6)) == 3
    for name in SCORES:
        assert column(tmp_path, name) == pytest.approx(column(scored, name))
    assert output.count(f"tuned {column(scored, 'val_exact_match')[-1]:.1%}") == 1


def test_a_score_picks_the_best_checkpoint_and_stops_the_run(tiny_model, dataset, unseen, tmp_path, capsys):
    run, more = tmp_path / "run", ["--monitor", "chrf", "--set", "trainer.val_check_interval=1", "--max-steps", 60]
    more += ["--set", "evaluation.max_new_tokens=4"]
    flags = train_flags(tiny_model, dataset, run, "--eval-dataset", unseen, "--set", "checkpoint.keep=1", *more)
    assert run_here(*flags, "--patience", 2) == 0
    scores = column(run, "val_chrf")
    best = {"step": scores.index(max(scores)) + 1, "val_chrf": max(scores)}
    assert json.loads((run / "summary.json").read_text())["best"] == best
    assert len(scores) == best["step"] + 2
    assert "stopped early" in capsys.readouterr().out

    assert run_here("evaluate", run, "--checkpoint", "best") == 0
    assert json.loads((run / "evaluation.json").read_text())["scores"]["chrf"]["tuned"] == pytest.approx(max(scores))
    assert run_here(*flags, "--patience", 2, "--resume") == 0
    assert column(run, "val_chrf") == scores
    assert run_here(*flags, "--patience", 3, "--resume") == 0
    assert len(column(run, "val_chrf")) > len(scores)


def test_at_most_max_rows_are_scored_and_an_image_keeps_its_rows(tiny_model, unseen):
    settings = make_settings(tiny_model, unseen, evaluation__max_rows=5)
    rows = scored_rows(FinetuneDataModule(settings).splits[0], settings)
    assert (len(rows), len({row.images for row in rows})) == (5, 3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--patience", 1], "--patience needs validation rows"),
        (["--val-fraction", 0.3, "--monitor", "json_fields"], "does not apply to the validation answers"),
        (["--monitor", "cer", "--set", "evaluation.scores=false"], "Keep one"),
    ],
)
def test_a_score_that_cannot_be_had_is_refused(tiny_model, dataset, tmp_path, capsys, more, message):
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, *more)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("text", "finished", "reference"), [("Two.", True, "two"), ("3", False, "2")])
def test_a_logged_answer_has_the_reference_that_it_matches_and_says_if_it_was_cut(text, finished, reference):
    shown = _validation_answer(row_with(["2", "two"]), generated(text, finished), None)
    assert (shown.text, shown.reference, shown.is_cut) == (text, reference, not finished)


def logged(folder, name):
    with next(folder.rglob("metrics.csv")).open() as file:
        return {int(line["step"]): float(line[name]) for line in csv.DictReader(file) if line[name]}


def test_a_recipes_logger_gets_every_step(scored, tmp_path):
    recipe = json.loads((scored / "recipe.json").read_text())
    logger = {"$class": "lightning.pytorch.loggers.csv_logs.CSVLogger", "save_dir": str(tmp_path / "logs")}
    recipe["trainer"] |= {"logger": logger, "max_steps": 5, "val_check_interval": 4}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    assert run_here("--recipe", tmp_path / "recipe.json", "--output-dir", tmp_path / "run") == 0
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert logged(tmp_path, "train/loss") == {line["step"]: line["loss"] for line in lines}
    assert logged(tmp_path, "val/cer") == {step: lines[step - 1]["val_cer"] for step in (4, 5)}


def test_a_users_own_trainer_logs_and_monitors_scores(tiny_model, dataset, unseen, tmp_path):
    settings = make_settings(tiny_model, dataset, data__eval_dataset=str(unseen), evaluation__scores=True, data__gbs=16)
    saver = ModelCheckpoint(tmp_path, monitor="val_cer")
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 2, "enable_checkpointing": True}
    quiet_trainer(max_epochs=3, callbacks=[saver], **options).fit(
        FinetuneModule(settings), FinetuneDataModule(settings)
    )
    assert list(logged(tmp_path, "perf/rows_per_second")) == [2, 3]
    assert saver.best_model_score.item() == pytest.approx(min(logged(tmp_path, "val/cer").values()))


def test_wandb_implies_scores_unless_the_users_collator_builds_the_prompts(tiny_model, dataset):
    settings = make_settings(tiny_model, dataset, wandb__project="project")
    assert wants_scores(settings)
    settings.data.collate_fn = lambda records: {}
    assert not wants_scores(settings)

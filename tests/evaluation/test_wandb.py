"""The real W&B client, offline."""

import json
import signal
from types import SimpleNamespace

import psutil
import pytest
import wandb

import vlm_finetune as vf
from tests.support.data import read_jsonl
from tests.support.ranks import train_on_ranks
from tests.support.runs import column, run_here, train_flags
from tests.support.wandb_log import as_dict, of_kind, offline_wandb, read_records, series
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.module import FinetuneModule
from vlm_finetune.training.callbacks.loggers import log_answers
from vlm_finetune.training.callbacks.scoring import ValidationAnswer


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    with offline_wandb(monkeypatch, tmp_path):
        yield


@pytest.fixture
def flags(tiny_model, dataset, unseen, tmp_path):
    more = ["--wandb-project", "tests", "--eval-dataset", unseen, "--set", "evaluation.max_new_tokens=4"]
    return train_flags(tiny_model, dataset, tmp_path / "run", *more)


def test_a_run_and_its_continuation(flags, tiny_model, unseen, tmp_path):
    run, flags = tmp_path / "run", [*flags, "--wandb-rows", 16, "--system", "Be brief."]
    assert run_here(*flags, "--max-steps", 5) == 0
    assert run_here(*flags, "--max-steps", 8, "--resume", "--wandb-artifact") == 0
    first, second = read_records(run)
    (started,), (continued,) = (of_kind(records, "run") for records in (first, second))
    assert (started.project, started.display_name) == ("tests", f"{tiny_model.name}-1xcpu-single")
    assert continued.run_id == started.run_id
    config, recipe = as_dict(continued.config.update), json.loads((run / "recipe.json").read_text())
    recipe["output_dir"], recipe["model"]["name"] = "run", tiny_model.name
    recipe["data"] |= {"dataset": "rows.jsonl", "eval_dataset": "rows.jsonl"}
    assert {name: config[name] for name in recipe} == recipe
    assert config["data"]["system"] == "Be brief."

    lines, records = read_jsonl(run / "metrics.jsonl"), first + second
    for name in ("train/loss", "train/lr", "train/grad_norm", "val/loss", "val/cer", "perf/data_wait_seconds"):
        key = name.replace("val/", "val_").rpartition("/")[2]
        assert series(records, name) == {line["step"]: line[key] for line in lines if key in line}
    assert series(records, "perf/tokens_saved")[1] == 1 - lines[0]["computed_tokens"] / lines[0]["tokens"]
    assert [series(records, "perf/cache_hit_rate")[step] for step in (6, 7)] == [1, 1]
    assert 0.1 < series(records, "perf/peak_memory_gb")[8] < 100
    assert ("*", "trainer/global_step") in [(each.glob_name, each.step_metric) for each in of_kind(first, "metric")]
    assert [each.exit_code for each in of_kind(records, "exit")] == [0, 0]

    tables = series(records, "val/answers.path")
    assert list(tables) == [4, 5, 8]
    table = json.loads(next(run.glob(f"wandb/offline-run-*/files/{tables[8]}")).read_text())
    assert table["columns"][:4] == ["images", "question", "reference", "answer"]
    asked = sorted([row["question"], row["answer"], "image" in row] for row in read_jsonl(unseen))
    assert sorted([*row[1:3], bool(row[0])] for row in table["data"]) == asked

    models = [[each for each in of_kind(part, "artifact") if each.type == "model"] for part in (first, second)]
    assert models[0] == []
    assert "adapter_model.safetensors" in [entry.path for entry in models[1][0].manifest.contents]


def test_the_table_marks_right_and_cut_answers():
    row, logged = Row("here", (Turn.of("user", "How many?"), Turn.of("assistant", "2")), ("2", "two")), {}
    logger = SimpleNamespace(log_metrics=lambda metrics, step: logged.update(metrics))
    answers = [ValidationAnswer(row, "Two.", "two", True, False), ValidationAnswer(row, "3", "2", False, True)]
    log_answers(logger, [*answers, answers[0]], count=2, step=1)
    assert [line[2:] for line in logged["val/answers"].data] == [["two", "Two.", True, False], ["2", "3", False, True]]


def test_sigterm_shows_as_preempted_and_a_deleted_run_gives_way_to_a_new_one(flags, tmp_path, monkeypatch, capsys):
    run, init = tmp_path / "run", wandb.init
    with monkeypatch.context() as patch:
        patch.setattr(FinetuneModule, "on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert run_here(*flags, "--max-steps", 2) == 143
    (records,) = read_records(run)
    assert of_kind(records, "preempting") and [each.exit_code for each in of_kind(records, "exit")] == [143]
    deleted = of_kind(records, "run")[0].run_id

    def refuse_the_deleted(**options):
        if options["id"] == deleted:
            raise wandb.errors.CommError("Run initialization has timed out after 90.0 sec.")
        return init(**options)

    monkeypatch.setattr(wandb, "init", refuse_the_deleted)
    assert run_here(*flags, "--max-steps", 2, "--resume") == 0
    assert f"cannot continue the run {deleted}" in capsys.readouterr().err
    started = {of_kind(records, "run")[0].run_id for records in read_records(run)}
    assert started - {deleted} == {(run / "wandb/id.txt").read_text()}


def test_only_rank_0_logs(flags, tmp_path):
    train_on_ranks(2, *flags, "--max-steps", 2, "--strategy", "fsdp2", timeout=120)
    (records,) = read_records(tmp_path / "run")
    assert of_kind(records, "run")[0].display_name.endswith("-2xcpu-fsdp2")
    assert list(series(records, "train/loss").values()) == column(tmp_path / "run", "loss")


def test_a_missing_login_is_reported_before_the_model_loads(flags, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setattr(FinetuneModule, "configure_model", lambda _: pytest.fail("the model loaded"))
    assert run_here(*flags) == 2
    assert "wandb login" in capsys.readouterr().err


def test_a_users_file_in_place_of_the_id_is_kept(flags, tmp_path, capsys):
    (id_file := tmp_path / "run/wandb/id.txt").parent.mkdir(parents=True)
    id_file.write_text("mine")
    assert run_here(*flags) == 2
    assert str(id_file) in capsys.readouterr().err
    assert id_file.read_text() == "mine"


def test_training_outlives_the_wandb_service(flags, tmp_path, monkeypatch, capsys):
    before, validate = set(psutil.Process().children()), FinetuneModule.on_validation_epoch_start

    def kill_the_service(module):
        for child in set(psutil.Process().children()) - before:
            if "wandb" in child.name():
                child.kill()
        validate(module)

    monkeypatch.setattr(FinetuneModule, "on_validation_epoch_start", kill_the_service)
    assert run_here(*flags, "--max-steps", 8, "--wandb-artifact") == 0
    assert column(tmp_path / "run", "step")[-1] == 8
    assert (tmp_path / "run/adapter/adapter_model.safetensors").is_file()
    assert "W&B failed" in capsys.readouterr().err


def test_a_trial_of_a_sweep_logs_to_the_run_that_the_agent_has_made(tiny_model, dataset, tmp_path, monkeypatch):
    for name, value in {"SWEEP_ID": "sweep1", "RUN_ID": "trial1", "PROJECT": "swept"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = tmp_path / "run"
    assert run_here(*train_flags(tiny_model, dataset, run, "--max-steps=2", "--plain=True", "--lora.rank=2")) == 0
    (records,) = read_records(run)
    started = of_kind(records, "run")[0]
    assert (started.sweep_id, started.run_id, started.project) == ("sweep1", "trial1", "swept")
    assert as_dict(started.config.update)["lora"]["rank"] == 2
    assert list(series(records, "train/loss").values()) == column(run, "loss")


@pytest.mark.parametrize("devices", [1, 2])
def test_train_logs_to_the_callers_run_and_leaves_it_open(devices, tiny_model, dataset, tmp_path):
    keywords = {"model": tiny_model, "accelerator": "cpu", "gbs": 4, "max_steps": 2, "plain": True, "devices": devices}
    with wandb.init(project="mine", dir=tmp_path, config={"model": "my own words"}) as callers_run:
        run = vf.train(dataset, output_dir=tmp_path / "run", precision="fp32", **keywords)
        assert wandb.run is callers_run
        assert callers_run.config["model"] == "my own words"
        callers_run.log({"afterwards": 1, "trainer/global_step": 3})
    (records,) = read_records(tmp_path)
    assert read_records(run.folder) == []
    assert list(series(records, "train/loss").values()) == column(run.folder, "loss")
    assert series(records, "afterwards") == {3: 1}
    assert len(of_kind(records, "exit")) == 1

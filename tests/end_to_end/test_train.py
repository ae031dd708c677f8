"""Training on one device, through the command line."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import read_jsonl, write_jsonl
from tests.support.reference import stock_batch
from tests.support.runs import assert_same_run, column, run_here, run_process, snapshot, train_flags

IMPORT_LINE = r"import time:.*\| *(.*)\n"


@pytest.fixture(scope="module")
def finished(tiny_model, dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished") / "run"
    done = run_process(*train_flags(tiny_model, dataset, run, "--epochs", 3), PYTHONPROFILEIMPORTTIME="1")
    done.imported = set(re.findall(IMPORT_LINE, done.stderr))
    done.stderr = re.sub(IMPORT_LINE, "", done.stderr)
    return run, done


def test_terminal_shows_the_plan_and_the_result_and_nothing_else(finished):
    run, done = finished
    assert done.returncode == 0, done.stderr
    for expected in ("13 rows about 4 images", "Trainable", "fp32", "shared_prefix", str(run / "adapter"), "Next"):
        assert expected in done.stdout
    assert [line for line in done.stderr.splitlines() if not re.match(r"Still working|[\w ]+ \d+(/\d+|$)", line)] == []


def test_run_imports_no_large_library_that_it_does_not_use(finished):
    imported = finished[1].imported
    assert "peft.peft_model" in imported
    assert not imported & {"datasets.arrow_dataset", "pandas.core", "sacrebleu.metrics"}


def test_run_folder(finished):
    run, _ = finished
    assert column(run, "step") == list(range(1, 13))
    assert column(run, "rows") == [4, 4, 4, 1] * 3
    assert column(run, "lr") == pytest.approx([0.003 * (12 - step) / 12 for step in range(12)])
    summary = json.loads((run / "summary.json").read_text())
    assert summary["fast_path"] == ["vision_cache", "packing", "shared_prefix", "sparse_logits"]
    assert summary["train_seconds"] >= sum(column(run, "step_seconds"))
    assert (summary["format_version"], summary["versions"]["torch"]) == (1, torch.__version__.partition("+")[0])
    assert "PeftModel.from_pretrained" in (run / "adapter/README.md").read_text()


def test_stock_peft_loads_the_adapter_and_shows_the_lower_loss(tiny_model, dataset, tmp_path):
    flags = ["--max-image-tokens", 4, "--eval-dataset", dataset]
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, *flags)) == 0
    batch = stock_batch(AutoProcessor.from_pretrained(tmp_path / "adapter"), read_jsonl(dataset), dataset.parent)
    base = AutoModelForImageTextToText.from_pretrained(tiny_model)
    before = base(**batch).loss.item()
    after = PeftModel.from_pretrained(base, tmp_path / "adapter")(**batch).loss.item()
    assert after == pytest.approx(column(tmp_path, "val_loss")[-1], rel=1e-4)
    assert after < before - 1


@pytest.mark.parametrize(
    "flags",
    [["--plain"], ["--mbs", 1], ["--plain", "--mbs", 3], ["--gradient-checkpointing"], ["--set", "data.workers=2"]],
)
def test_how_it_is_computed_does_not_change_the_run(finished, tiny_model, dataset, tmp_path, flags):
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, "--epochs", 3, *flags)) == 0
    assert_same_run(tmp_path, finished[0])


def test_saved_recipe_repeats_the_run_in_a_new_folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_here("--recipe", finished[0] / "recipe.json") == 0
    (run,) = Path("runs").iterdir()
    assert_same_run(run, finished[0])


@pytest.mark.parametrize(
    ("flags", "steps"), [(["--max-steps", 14], 14), (["--max-steps", 14, "--epochs", 1], 4), (["--max-steps", 2], 2)]
)
def test_first_limit_wins_and_the_last_step_is_validated(tiny_model, dataset, tmp_path, flags, steps):
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, "--eval-dataset", dataset, *flags)) == 0
    lines = read_jsonl(tmp_path / "metrics.jsonl")
    assert len(lines) == steps
    assert [line["step"] for line in lines if "val_loss" in line] == sorted({*range(4, steps, 4), steps})


def test_validation_every_few_steps(tiny_model, dataset, tmp_path):
    flags = ["--eval-dataset", dataset, "--epochs", 3, "--set", "trainer.val_check_interval=5"]
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, *flags)) == 0
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl") if "val_loss" in line] == [5, 10, 12]


def test_warm_up_and_cosine(tiny_model, dataset, tmp_path):
    flags = ["--max-steps", 6, "--lr", 3, "--set", "schedule.name=cosine", "--set", "schedule.warmup_steps=2"]
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, *flags)) == 0
    assert column(tmp_path, "lr") == pytest.approx([1, 2, 3, 2.56066, 1.5, 0.43934], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "./no-model"], "The model folder ./no-model does not exist"),
        (["--model", "."], "has no config.json"),
        (["--dataset", "nowhere.jsonl"], "The dataset nowhere.jsonl does not exist"),
        (["--dataset", "empty.jsonl"], "empty.jsonl has no rows"),
        (["--dataset", "lost.jsonl"], "lost.jsonl:2: the image"),
        (["--gbs", 0], "--gbs (data.gbs) must be at least 1"),
        (["--mbs", 0], "--mbs (data.mbs) must be at least 1"),
        (["--max-length", 20], "over the limit of 20"),
        (["--set", "lora.targets=nothing"], "q_proj"),
        (["--accelerator", "gpu", "--devices", 99], "--accelerator cpu"),
        (["--output-dir", "empty.jsonl"], "is a file"),
    ],
)
def test_wrong_input_gets_status_2_and_writes_nothing(
    tiny_model, dataset, tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "empty.jsonl", [])
    write_jsonl(
        tmp_path / "lost.jsonl", [{"question": "x", "answer": "y", "image": image} for image in (None, "a.png")]
    )
    assert run_here(*train_flags(tiny_model, dataset, "run", *flags)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_model_that_is_not_on_the_hub(dataset, tmp_path):
    done = run_process(*train_flags("nobody/nothing", dataset, tmp_path / "run"))
    assert done.returncode == 2
    assert "Cannot load the model nobody/nothing" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("only_adapter", [False, True])
def test_another_run_is_never_overwritten(finished, tiny_model, dataset, tmp_path, capsys, only_adapter):
    inside = "adapter" if only_adapter else ""
    shutil.copytree(finished[0] / inside, tmp_path / "run" / inside)
    before = snapshot(tmp_path)
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "run")) == 2
    assert "new --output-dir" in capsys.readouterr().err
    assert snapshot(tmp_path) == before

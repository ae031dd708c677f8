"""No work is lost, and a resumed run is the run that would have been."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.data import draw, mixed_dataset, write_jsonl
from tests.support.faults import RECIPE, fault
from tests.support.ranks import run_ranks, train_on_ranks
from tests.support.runs import assert_same_run, column, run_here, run_process, snapshot
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.runs.folder import RunFolder

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def copied(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / "run")


def test_killed_on_one_device_and_resumed_on_two(flags, uninterrupted, tmp_path):
    killed = run_ranks(1, *flags(tmp_path, *RECIPE, "--save-every", 5), **fault("kill", step=7))
    assert killed.statuses == [-signal.SIGKILL]
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
    resumed = run_process(*flags(tmp_path, "--resume", "--strategy", "fsdp2", "--devices", 2))
    assert resumed.returncode == 0, resumed.stderr
    assert "after step 5" in resumed.stdout
    assert_same_run(tmp_path, uninterrupted)


@pytest.mark.parametrize("step", [3, 4])
def test_sigterm_on_one_rank_saves_and_all_leave(flags, uninterrupted, tmp_path, step):
    stopped = run_ranks(2, *flags(tmp_path, *RECIPE, "--strategy", "fsdp2"), **fault("sigterm", step, rank=1))
    assert stopped.statuses == [128 + signal.SIGTERM, 0], stopped.output
    assert RunFolder(tmp_path).checkpoint_steps() == [step]
    train_on_ranks(3, *flags(tmp_path, "--resume"))
    assert_same_run(tmp_path, uninterrupted)


def test_ctrl_c_saves_and_dropout_goes_on_as_it_would_have(flags, tmp_path):
    more = ["--set", "lora.dropout=0.3", "--set", "data.workers=1"]
    assert run_here(*flags(tmp_path / "whole", *more)) == 0
    stopped = run_ranks(1, *flags(tmp_path / "run", *RECIPE, *more), **fault("ctrl-c", step=2))
    assert stopped.statuses == [128 + signal.SIGINT], stopped.output
    assert "--resume" in stopped.output
    assert "Traceback" not in stopped.output
    assert run_here(*flags(tmp_path / "run", "--resume", *more)) == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(("kind", "status"), [("full disk", 1), ("kill during save", -signal.SIGXFSZ)])
def test_failed_save_leaves_the_previous_checkpoint(flags, uninterrupted, tmp_path, kind, status):
    failed = run_ranks(1, *flags(tmp_path, *RECIPE, "--save-every", 1), **fault(kind, step=3))
    assert failed.statuses == [status], failed.output
    assert ("Cannot write the checkpoint" in failed.output) == (kind == "full disk")
    assert RunFolder(tmp_path).checkpoint_steps() == [1, 2]
    assert run_here(*flags(tmp_path, "--resume")) == 0
    assert_same_run(tmp_path, uninterrupted)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("name", ["rank-00000.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
def test_damaged_checkpoint_falls_back_with_a_warning(flags, uninterrupted, copied, capsys, name, damage):
    file = RunFolder(copied).checkpoint(8) / name
    content = file.read_bytes()
    if damage == "deleted":
        file.unlink()
    else:
        file.write_bytes(content[:-40] if damage == "cut" else content.replace(b"8", b"9"))
    assert run_here(*flags(copied, "--resume")) == 0
    said = capsys.readouterr()
    assert "step-00000008 is damaged" in said.err
    assert "after step 7" in said.out
    assert_same_run(copied, uninterrupted)


def test_resume_without_a_checkpoint_starts_afresh(flags, uninterrupted, tmp_path, capsys):
    assert run_ranks(1, *flags(tmp_path, *RECIPE, "--resume"), **fault("kill", step=3)).statuses == [-signal.SIGKILL]
    assert run_here(*flags(tmp_path, "--resume")) == 0
    assert "starting afresh" in capsys.readouterr().out
    assert_same_run(tmp_path, uninterrupted)


def test_resuming_a_finished_run_changes_nothing(uninterrupted, copied):
    assert run_here("--recipe", copied / "recipe.json", "--resume") == 0
    assert_same_run(copied, uninterrupted)
    assert column(copied, "step_seconds") == column(uninterrupted, "step_seconds")


@pytest.mark.parametrize("first", [["--epochs", 1], ["--max-steps", 3]])
def test_a_higher_limit_extends_a_finished_run(flags, tmp_path, first):
    flat = ["--set", "schedule.name=constant"]
    assert run_here(*flags(tmp_path / "whole", *flat)) == 0
    assert run_here(*flags(tmp_path / "run", *flat, *first)) == 0
    assert run_here(*flags(tmp_path / "run", *flat, "--resume")) == 0
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--set", "lora.rank=4"], "lora.rank was 16, and is now 4"),
        (["--set", "lora.targets=q_proj"], "lora.targets was"),
        (["--set", "lora.dropout=0.1"], "lora.dropout was 0.0, and is now 0.1"),
        (["--gbs", 2], "--gbs was 4, and is now 2"),
        (["--split", "train[:12]"], "--dataset was"),
        (["--dataset", "other/rows.jsonl"], "is now other/rows.jsonl"),
        (["--model", "./other"], "--model was"),
        (["--epochs", 1], "has done 8 steps"),
    ],
)
def test_a_different_run_is_refused(flags, copied, tmp_path, monkeypatch, capsys, change, message):
    monkeypatch.chdir(tmp_path)
    mixed_dataset(save_tiny_idefics(tmp_path / "other", seed=1))
    draw(tmp_path / "other/2.png", 6)
    before = snapshot(copied)
    assert run_here(*flags(copied, "--resume", *change)) == 2
    assert message in capsys.readouterr().err
    assert snapshot(copied) == before


def test_keeps_the_newest_and_the_best(flags, tmp_path):
    unlike = write_jsonl(tmp_path / "unlike.jsonl", [{"question": "Say hi.", "answer": "QJXZ" * 9}])
    more = [
        "--lr",
        0.02,
        "--eval-dataset",
        unlike,
        "--set",
        "trainer.val_check_interval=1",
        "--set",
        "checkpoint.keep=2",
        "--save-every",
        1,
    ]
    assert run_here(*flags(tmp_path, *more, "--set", "schedule.name=constant")) == 0
    losses = column(tmp_path, "val_loss")
    best = 1 + losses.index(min(losses))
    assert best < 7
    assert RunFolder(tmp_path).checkpoint_steps() == [best, 7, 8]
    assert json.loads((tmp_path / "summary.json").read_text())["best"]["step"] == best


def test_checkpoint_is_json_and_adapter_tensors(uninterrupted):
    checkpoint = RunFolder(uninterrupted).checkpoint(8)
    assert sorted(path.name for path in checkpoint.iterdir()) == ["checkpoint.json", "rank-00000.safetensors"]
    assert json.loads((checkpoint / "checkpoint.json").read_text())["format_version"] == 1
    assert all(".lora_" in name for name in load_file(checkpoint / "rank-00000.safetensors"))


def test_disable_ckpt_keeps_the_result(flags, uninterrupted, tmp_path):
    assert run_here(*flags(tmp_path, "--disable-ckpt", "--save-every", 1)) == 0
    assert not (tmp_path / "checkpoints").exists()
    assert_same_run(tmp_path, uninterrupted)


def test_format_1_resumes(tmp_path, monkeypatch):
    """The fixture was written by the first release. It is never regenerated."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    assert run_here("--recipe", "stopped/recipe.json", "--resume") == 0
    assert_same_run(Path("stopped"), Path("finished"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("lora.dropout=0.1", "lora.dropout was 0.0, and is now 0.1"),  # which only its recipe records
        ("lora.use_rslora=true", "other lora settings was {}"),
        ("data.gbs=2", "--gbs was 4"),
    ],
)
def test_format_1_refuses_a_different_run(tmp_path, monkeypatch, capsys, change, message):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    before = snapshot(Path("stopped"))
    assert run_here("--recipe", "stopped/recipe.json", "--resume", "--set", change) == 2
    assert message in capsys.readouterr().err
    assert snapshot(Path("stopped")) == before


def test_format_1_keeps_its_order(tmp_path, monkeypatch, capsys):
    """Whether it is resumed without its recipe's word on the order, or trained again from that recipe."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    recipe = ["--recipe", "finished/recipe.json"]
    resume = [*recipe, "--output-dir", "stopped", "--resume"]
    assert run_here(*resume, "--set", "data.fit_groups=null") == 0
    assert_same_run(Path("stopped"), Path("finished"))
    assert run_here(*resume, "--epochs", 4, "--set", "data.fit_groups=true") == 2
    assert "data.fit_groups was false, and is now true" in capsys.readouterr().err
    for name in ("finished", "stopped"):
        assert run_here("--recipe", f"{name}/recipe.json", "--output-dir", f"{name} again") == 0
        assert_same_run(Path(f"{name} again"), Path("finished"))
    assert run_here(*recipe, "--output-dir", "fitted", "--set", "data.fit_groups=null") == 0
    assert column(Path("fitted"), "tokens") != column(Path("finished"), "tokens")


def test_format_1_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    assert run_here("evaluate", "finished", "--model", "./model", "--max-new-tokens", 2) == 0
    loss = json.loads(Path("finished/evaluation.json").read_text())["scores"]["loss"]["tuned"]
    assert loss == pytest.approx(column(Path("finished"), "val_loss")[-1], rel=1e-4)
